"""Marks each layer with the type of its products, and applies that while the layer is called."""

from __future__ import annotations

import dataclasses
import functools
import json
import weakref
from collections.abc import Callable, Container, Iterable
from typing import Any

import keras
import tensorflow as tf

from tf_mixed import transactions
from tf_mixed.autocasting import handling, payoff
from tf_mixed.autocasting.decisions import LayerSetting, ProductId
from tf_mixed.autocasting.products import multiplying
from tf_mixed.autocasting.recomputation import calling
from tf_mixed.autocasting.summary import ProductLog
from tf_mixed.autocasting.weights import adapters
from tf_mixed.compat import keras_layers, tf_traces
from tf_mixed.optimizers import demand

_MARK = "_tf_mixed_autocast"  # the attribute of a layer
IN_CHECKPOINTS = "tf_mixed_kept"  # begins the name of a layer's child
_METHODS = ("call", "quantized_call")  # Keras runs one or the other
_FUNCTIONS = ("train_function", "test_function", "predict_function")


@dataclasses.dataclass(frozen=True)
class _Mark:
    setting: LayerSetting
    log: ProductLog
    arguments: dict[str, Any]
    # Each argument that names it, `keep_float32` or `recompute`, with the model of that call.
    choices: frozenset[tuple[str, weakref.ref[keras.Layer]]] = frozenset()


class _WrappedMethod:
    """Stands in for a method of one layer, and runs it under the layer's current setting."""

    def __init__(self, layer: keras.Layer, method: Callable[..., Any]) -> None:
        functools.update_wrapper(self, method, updated=())
        self.layer, self.method = layer, method

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("method"), name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # Do not add `do_not_convert`: AutoGraph reaches the method through these functions.
        mark = vars(self.layer)[_MARK]
        if "recompute" not in choices_of(self.layer):
            return handling.after_call(self._call(mark, args, kwargs))
        call = functools.partial(self._call, mark, args, kwargs)
        name = f"The layer {self.layer.name!r}"
        return handling.after_call(calling.recomputed(call, (args, kwargs), name))

    def _call(self, mark: _Mark, args: Any, kwargs: dict[str, Any]) -> Any:
        with handling.around_call(self.layer, mark.setting, mark.log, args, kwargs):
            if equation := adapters.equation_of(self.layer):
                outputs = adapters.call(self.layer, equation, *args, **kwargs)
            else:
                outputs = self.method(*args, **kwargs)
        return outputs


def _is_marked(function: Any) -> bool:
    return isinstance(function, _WrappedMethod) or _MARK in getattr(function, "__dict__", ())


def marks_in(model: keras.Layer) -> dict[keras.Layer, tuple[LayerSetting, ProductLog]]:
    """A layer that was made after `set_dtype` has none, and counts as part of its parent."""
    marks = ((layer, vars(layer).get(_MARK)) for layer in keras_layers.all_layers(model))
    return {layer: (mark.setting, mark.log) for layer, mark in marks if mark}


def _settings_in(model: keras.Layer) -> dict[keras.Layer, LayerSetting]:
    return {layer: setting for layer, (setting, _) in marks_in(model).items()}


def is_on(model: keras.Layer, dtypes: Container[str] = ("float16", "bfloat16")) -> bool:
    return any(setting.dtype in dtypes for setting in _settings_in(model).values())


def wants_check(model: keras.Layer) -> bool:
    return any(s.check and s.dtype == "float16" for s in _settings_in(model).values())


def calls_behind(model: keras.Layer) -> set[object]:
    """It changes with each `set_dtype` of the model or of a part."""
    return {setting.estimator for setting in _settings_in(model).values()}


def kept_products(model: keras.Layer) -> list[ProductId]:
    settings = _settings_in(model).items()
    return [ProductId(layer, *place) for layer, s in settings for place in sorted(s.kept)]


def keep_in_float32(chosen: Iterable[ProductId]) -> None:
    """Until the next `set_dtype`. Each `tf.function` that has run their layers is traced anew."""
    for layer, *place in chosen:
        restore_kept(layer, [place])


def kept_of(layer: keras.Layer) -> list[tuple[int, bool]]:
    return sorted(vars(layer)[_MARK].setting.kept) if _MARK in vars(layer) else []


def restore_kept(layer: keras.Layer, places: Iterable[Iterable[Any]]) -> None:
    """Adds these to its own, if it is under `autocast`."""
    if _MARK in vars(layer) and (new := set(map(tuple, places)) - set(kept_of(layer))):
        _change(layer, kept=frozenset([*kept_of(layer), *new]))


def _track_kept(layer: keras.Layer) -> None:
    """Gives it an empty child, whose name tells a `tf.train.Checkpoint` its kept products."""
    layer._maybe_initialize_trackable()  # noqa: SLF001
    for name in [x for x in layer._unconditional_dependency_names if x.startswith(IN_CHECKPOINTS)]:  # noqa: SLF001
        layer._delete_tracking(name)  # noqa: SLF001
    if kept := kept_of(layer):
        layer._track_trackable(tf.Module(), IN_CHECKPOINTS + json.dumps(kept))  # noqa: SLF001


def call_of(layer: keras.Layer) -> dict[str, Any]:
    """The arguments with which `set_dtype` was given this layer, unless a later call covers it."""
    mark = vars(layer).get(_MARK)
    return dict(mark.arguments) if mark and mark.setting.estimator.model() is layer else {}


def choices_of(layer: keras.Layer) -> set[str]:
    """The arguments of `autocast` that have named it."""
    return {name for name, _ in vars(layer)[_MARK].choices} if _MARK in vars(layer) else set()


def leave_in_float32(model: keras.Layer) -> None:
    """As `keep_in_float32`, for all that waits for a check which cannot be made."""
    for layer, setting in _settings_in(model).items():
        if setting.check and setting.dtype == "float16":
            _change(layer, dtype="float32", reason="it could not be compared with float32")


def _change(layer: keras.Layer, **fields: Any) -> None:
    mark = vars(layer)[_MARK]
    _set_mark(layer, dataclasses.replace(mark, setting=dataclasses.replace(mark.setting, **fields)))


def set_dtype(
    model: keras.Layer,
    dtype: str,
    chosen: Iterable[keras.Layer],
    check: bool = True,
    products: str = "auto",
    blocks: Container[keras.Layer] = (),
) -> None:
    """Sets `model` to `dtype`, but for the `chosen` layers and those that preprocess.

    The `blocks` are recomputed.
    """
    multiplying.install()
    calling.take_over_remat(_is_marked)
    demand.SELF_SCALING[model] = is_on
    estimator = payoff.Estimator(model, products)
    arguments = {"dtype": dtype, "check": check, "products": products}
    kept, preprocessing = map(_with_parts, (chosen, keras_layers.preprocessing_layers(model)))
    is_replaced = functools.cache(lambda owner: model in _with_parts([owner]))
    for layer in keras_layers.all_layers(model):
        # A call replaces the choices that were made for this model, or for one around it.
        earlier = vars(layer)[_MARK].choices if _MARK in vars(layer) else ()
        choices = {
            (name, x) for name, x in earlier if not is_replaced(layer if x() is None else x())
        }
        for name, named in (("keep_float32", kept), ("recompute", blocks)):
            choices |= {(name, weakref.ref(model))} if layer in named else set()
        reason = "it preprocesses" if layer in preprocessing else ""
        reason = "it is in `keep_float32`" if "keep_float32" in dict(choices) else reason
        reason = "autocast is off" if dtype == "float32" else reason
        setting = LayerSetting("float32" if reason else dtype, reason, check, estimator)
        _set_mark(layer, _Mark(setting, ProductLog(), arguments, frozenset(choices)))
        for name in _METHODS:
            if not isinstance(method := getattr(layer, name), _WrappedMethod):
                transactions.assign(vars(layer), name, _WrappedMethod(layer, method))
    for holder in _models_that_run(model):
        for name in _FUNCTIONS:
            transactions.assign(vars(holder), name, None)


def _with_parts(layers: Iterable[keras.Layer]) -> set[keras.Layer]:
    return {part for layer in layers for part in keras_layers.all_layers(layer)}


def _set_mark(layer: keras.Layer, mark: _Mark) -> None:
    if old := vars(layer).get(_MARK):
        tf_traces.note_replacement(old.setting.version, mark.setting.version)
    transactions.assign(vars(layer), _MARK, mark)
    if mark.setting.kept or (old and old.setting.kept):
        _track_kept(layer)


def _models_that_run(model: keras.Layer) -> list[keras.Model]:
    """The models inside `model`, and those under `autocast` that share a layer with it."""
    layers = set(keras_layers.all_layers(model))
    others = list(demand.SELF_SCALING)
    holders = (other for other in others if not layers.isdisjoint(keras_layers.all_layers(other)))
    return [holder for holder in (*layers, *holders) if isinstance(holder, keras.Model)]
