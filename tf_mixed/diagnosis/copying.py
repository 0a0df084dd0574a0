"""Copies a model. The copy shares nothing with it but the preprocessor of a KerasHub task.

That has nothing to train, and its config does not always rebuild it.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import tempfile
from collections.abc import Callable
from typing import Any

import keras
from keras.src.models import functional

from tf_mixed import scopes
from tf_mixed.compare import probe
from tf_mixed.compat import keras_layers
from tf_mixed.errors import UserError

Copies = dict[keras.Layer, keras.Layer]
_ERRORS = (NotImplementedError, TypeError, ValueError)
_OF_LORA = ("_lora_enabled_layers", "_lora_rank")  # KerasHub needs them to save the adapters


def copies_of(model: keras.Model, x: Any = None) -> Copies:
    """Each layer's built copy, `model`'s too. `x` is a batch, which a subclassed model may need."""
    preprocessor, made = keras_layers.preprocessor_of(model), Copies()
    shared = keras_layers.all_layers(preprocessor) if isinstance(preprocessor, keras.Layer) else []
    layers = [layer for layer in keras_layers.all_layers(model) if layer not in shared]
    try:
        with contextlib.ExitStack() as stack:
            classes = {type(layer).__name__: type(layer) for layer in layers}
            stack.enter_context(keras.saving.custom_object_scope(classes))
            for part in filter(has_own_constructor, layers):
                complete = functools.partial(_complete_config, part, part.get_config)
                stack.enter_context(scopes.shadowed(part, "get_config", complete))
            whole = _structure(made, model)
        if x is not None:
            probe.build(whole, x)
        elif probe.has_call(whole) and not whole.built:
            whole.build_from_config(model.get_build_config())
        if set(layers) & set(keras_layers.all_layers(whole)):
            raise ValueError("its `from_config` reuses the original's layers")
        copies = _paired(model, whole, made)
        for original in filter(copies.__contains__, layers):
            _copy_state(original, copies[original])
    except _ERRORS as error:
        raise UserError(
            "The model could not be copied. Give it and its custom layers a `get_config`, and "
            f"pass `sample` so that the copy can be built. The cause: {error}"
        ) from error
    return {layer: copies[layer] for layer in layers if layer in copies}


def _complete_config(model: keras.Model, get_config: Callable[[], Any]) -> dict[str, Any]:
    """With the settings that it has stored but leaves out, as KerasHub's Llama does with one."""
    names = set[str]()
    for kind in type(model).__mro__:  # up to the first that hands no keywords on
        parameters = inspect.signature(vars(kind).get("__init__", lambda **_: None)).parameters
        names |= parameters.keys()
        if all(p.kind is not p.VAR_KEYWORD for p in parameters.values()) or kind is keras.Model:
            break
    stored = {k: v for k, v in vars(model).items() if k in names and isinstance(v, int | float)}
    return {**stored, **get_config()}


def _structure(made: Copies, item: Any) -> Any:
    if not isinstance(item, keras.Layer):
        return item
    if item not in made:
        made[item] = _new_like(made, item)
    return made[item]


def _new_like(made: Copies, layer: keras.Layer) -> keras.Layer:
    if isinstance(layer, keras.layers.Lambda):  # its config would lose the function's globals
        return copy_lambda(layer)
    if not probe.is_container(layer):
        return _from_config(made, layer)
    # A clone of such a model loses its class, so that is for one whose config does not rebuild it.
    if has_own_constructor(layer):
        with contextlib.suppress(*_ERRORS):
            rebuilt = _from_config(made, layer)
            if _outline(rebuilt) == _outline(layer):
                return rebuilt
    return keras.models.clone_model(layer, clone_function=functools.partial(_structure, made))


def _outline(model: keras.Layer) -> list[Any]:
    """The layers' classes, and the settings of Keras's own but for those that are copied later."""

    def settings(layer: keras.Layer) -> Any:
        config = layer.get_config() if keras_layers.is_keras_layer(layer) else {}
        plain = {k: v for k, v in config.items() if isinstance(v, str | int | float)}
        return {k: v for k, v in plain.items() if not k.startswith(("name", "trainable", "lora"))}

    return [(type(layer), settings(layer)) for layer in keras_layers.all_layers(model)]


def _from_config(made: Copies, layer: keras.Layer) -> keras.Layer:
    # A config may hold layers themselves. A `from_config` of one's own expects them serialized.
    has_own = has_own_from_config(layer)
    convert = _serialized if has_own else functools.partial(_structure, made)
    config = keras.tree.map_structure(convert, layer.get_config())
    if (
        "preprocessor" in config
        and (preprocessor := keras_layers.preprocessor_of(layer)) is not None
    ):
        config["preprocessor"] = preprocessor
    return type(layer).from_config(config)


def _serialized(item: Any) -> Any:
    return keras.saving.serialize_keras_object(item) if isinstance(item, keras.Layer) else item


def _paired(original: keras.Layer, new: keras.Layer, made: Copies) -> Copies:
    """Layers of one class have their parts in one order. A clone has those of the graph alone."""
    parts, new_parts = map(keras_layers.child_layers, (original, new))
    if type(original) is type(new):
        pairs = list(zip(parts, new_parts, strict=True))
    else:
        pairs = [(part, made[part]) for part in parts if part in made]
    return {original: new} | {k: v for pair in pairs for k, v in _paired(*pair, made).items()}


def _copy_state(original: keras.Layer, layer: keras.Layer) -> None:
    """As saving and loading would, which also restores adapted statistics and vocabularies."""
    if not (adapter := adapter_settings(original)):
        store: dict[str, Any] = {}
        original.save_own_variables(store)
        layer.load_own_variables(store)
    elif not adapter_settings(layer):
        layer.enable_lora(*adapter)
    if has_assets(original):
        with tempfile.TemporaryDirectory() as folder:
            original.save_assets(folder)
            layer.load_assets(folder)
    layer.trainable = original.trainable
    for old, new in zip(
        keras_layers.own_weights(original), keras_layers.own_weights(layer), strict=True
    ):
        new.trainable = old.trainable
        if adapter:  # saving would merge it, and loading leave it at zero, where it cannot learn
            new.assign(old)
    vars(layer).update({k: v for k, v in vars(original).items() if k in _OF_LORA})
    copy_remat_mode(original, layer)


def adapter_settings(layer: keras.Layer) -> tuple[int, float] | None:
    """The arguments of `enable_lora`, if the layer has LoRA."""
    return (layer.lora_rank, layer.lora_alpha) if vars(layer).get("lora_enabled") else None


def has_own_constructor(model: keras.Layer) -> bool:
    """Whether it is a functional model that makes its own graph, as KerasHub's do."""
    is_functional = isinstance(model, functional.Functional)
    return is_functional and not functional.functional_like_constructor(type(model))


def has_own_from_config(layer: keras.Layer) -> bool:
    return not type(layer).from_config.__module__.startswith("keras.")


def has_assets(layer: keras.Layer) -> bool:
    """Whether it saves files, such as a vocabulary."""
    return hasattr(layer, "save_assets")


def copy_lambda(layer: keras.layers.Lambda) -> keras.layers.Lambda:
    arguments = (layer.function, layer._output_shape, layer.mask, layer.arguments)  # noqa: SLF001
    return keras.layers.Lambda(*arguments, name=layer.name)


def copy_remat_mode(original: keras.Layer, copy: keras.Layer) -> None:
    """A layer takes it from the `RematScope` in which it is made, and its config lacks it."""
    copy._remat_mode = original._remat_mode  # noqa: SLF001
