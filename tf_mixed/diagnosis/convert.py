"""`to_mixed`, and the copy of a model that it starts from, which shares nothing with it."""

from __future__ import annotations

import tempfile
import warnings
from collections.abc import Iterable, Sequence
from typing import Any

import keras

from tf_mixed import internals, progress
from tf_mixed.diagnosis import batches, findings, keeping, objectives, probe, trials
from tf_mixed.diagnosis.batches import Batch
from tf_mixed.errors import UserError


def to_mixed(
    model: keras.Model,
    sample: Any = None,
    keep_float32: Iterable[str | type] = (),
    dtype: str = "float16",
) -> keras.Model:
    """Returns an uncompiled mixed-precision copy of a float32 model, with the same weights.

    Output layers, preprocessing layers, softmax, exponentials, unit and spectral normalization, and
    layers with an `activity_regularizer` stay in float32.

    Args:
        model: A built model. A subclassed one needs a working `get_config`.
        sample: Inputs, as arrays or a batched `tf.data.Dataset`. The model is tried on the first
            256 examples, or 8 batches. Layers in which float16 overflows, parts from float32 or
            raises a type error stay in float32 too.
        keep_float32: More layers to keep, by name or class. That includes the layers in them.
        dtype: `"float16"` or `"bfloat16"`.
    """
    if dtype not in ("float16", "bfloat16"):
        raise UserError(f'`dtype` must be "float16" or "bfloat16". Received: dtype={dtype!r}')
    data = [] if sample is None else batches.first_batches(model, sample, None, 32, 8)
    inputs = [batch.x for batch in data] if probe.has_call(model) else []
    if inputs:
        probe.build(model, inputs[0])
    if probe.has_call(model) and not model.built:
        raise UserError("The model is not built. Call it on some data first, or pass `sample`.")

    half = keeping.of_to_mixed(model, keeping.named(model, keep_float32), inputs, f"mixed_{dtype}")
    if data and dtype == "float16":
        with progress.shown("to_mixed"):
            progress.stage("trying layers in float32")
            half = keeping.without(half, _needed(model, half, data))

    copy = copied(model, inputs[0] if inputs else None)
    policies = {**dict.fromkeys(probe.float_layers(model), "float32"), **half}
    for original, layer in zip(
        internals.all_layers(model), internals.all_layers(copy), strict=True
    ):
        if original in policies:
            probe.set_policy(layer, policies[original])
    return _as_mixed_model(copy, f"mixed_{dtype}")


def _needed(model: keras.Model, half: keeping.Policies, data: Sequence[Batch]) -> list[keras.Layer]:
    if probe.has_call(model):
        training = objectives.through_call(model, objectives.any_loss(model))
        modes = [training, objectives.through_call(model, None, training=False)]
    else:
        modes = [training := objectives.through_train_step(model)]
    runs = [(mode, b, b is data[0] and mode is training) for b in data for mode in modes]
    choices = keeping.find_layers_to_keep(model, half, runs, as_copy=True)
    if choices and not choices[-1].layers:
        (finding,) = findings.of(choices[-1:], trials.layers_in(choices))
        warnings.warn(
            f"The copy does not give float32's answers, whichever layers stay in float32. "
            f"{finding} Use `tf_mixed.autocast(model)` instead.",
            stacklevel=3,
        )
    return trials.layers_in(choices)


def _as_mixed_model(model: keras.Model, policy: str) -> keras.Model:
    """Sets the model's own policy, by which `compile` decides to scale the loss."""
    if isinstance(model, keras.Sequential):
        first = model.layers[0]
        if first.compute_dtype == "float32" or not first.autocast:
            # A mixed `Sequential` narrows its inputs, also once it is saved and loaded.
            outputs = model.outputs[0] if len(model.outputs) == 1 else model.outputs
            model = keras.Model(model.inputs[0], outputs, name=model.name)
    elif not probe.is_container(model):
        model.autocast = keeping.narrows_inputs(model)
    model.dtype_policy = policy
    return model


def copied(model: keras.Model, x: Any = None) -> keras.Model:
    """A built copy. `x` is a batch of inputs, which a subclassed model may need."""
    layers = internals.all_layers(model)
    try:
        with keras.saving.custom_object_scope({type(a).__name__: type(a) for a in layers}):
            copy = _structure(model)
        if x is not None:
            probe.build(copy, x)
        elif probe.has_call(copy) and not copy.built:
            copy.build_from_config(model.get_build_config())
        if set(layers) & set(internals.all_layers(copy)):
            raise ValueError("its `from_config` reuses the original's layers")
        for original, layer in zip(layers, internals.all_layers(copy), strict=True):
            _copy_state(original, layer)
            internals.copy_remat_mode(original, layer)
    except (NotImplementedError, TypeError, ValueError) as error:
        raise UserError(
            "The model could not be copied. Give it and its custom layers a `get_config`, and "
            f"pass `sample` so that the copy can be built. The cause: {error}"
        ) from error
    return copy


def _structure(item: Any) -> Any:
    if not isinstance(item, keras.Layer):
        return item
    if probe.is_container(item):
        return keras.models.clone_model(item, clone_function=_structure)
    if isinstance(item, keras.layers.Lambda):  # its config would lose the function's globals
        return internals.copy_lambda(item)
    # A config may hold layers themselves. A `from_config` of one's own expects them serialized.
    convert = _serialized if internals.has_own_from_config(item) else _structure
    return type(item).from_config(keras.tree.map_structure(convert, item.get_config()))


def _serialized(item: Any) -> Any:
    return keras.saving.serialize_keras_object(item) if isinstance(item, keras.Layer) else item


def _copy_state(original: keras.Layer, layer: keras.Layer) -> None:
    """As saving and loading would, which also restores adapted statistics and vocabularies."""
    store: dict[str, Any] = {}
    original.save_own_variables(store)
    layer.load_own_variables(store)
    if internals.has_assets(original):
        with tempfile.TemporaryDirectory() as folder:
            original.save_assets(folder)
            layer.load_assets(folder)
    layer.trainable = original.trainable
    for old, new in zip(internals.own_weights(original), internals.own_weights(layer), strict=True):
        new.trainable = old.trainable
