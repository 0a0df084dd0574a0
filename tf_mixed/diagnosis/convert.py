"""`to_mixed`."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import keras

from tf_mixed import internals
from tf_mixed.diagnosis import batches, cloning, overflows, probe
from tf_mixed.errors import UserError

# They exponentiate, sum squares, or see data before it is normalized.
_UNSAFE_CLASSES = (keras.layers.Softmax, keras.layers.UnitNormalization)
_UNSAFE_ACTIVATIONS = ("exponential", "log_softmax", "softmax")


def to_mixed(
    model: keras.Model,
    sample: Any = None,
    keep_float32: Iterable[str | type] = (),
    dtype: str = "float16",
) -> keras.Model:
    """Returns an uncompiled mixed-precision copy of a float32 model, with the same weights.

    Output layers, preprocessing layers, softmax, exponentials and unit normalization stay in
    float32.

    Args:
        model: A built model. A subclassed one needs a working `get_config`.
        sample: Inputs, as arrays or a batched `tf.data.Dataset`. Layers whose inputs or outputs
            would overflow on the first 256 examples, or 8 batches, stay in float32 too.
        keep_float32: More layers to keep, by name or class. That includes the layers in them.
        dtype: `"float16"` or `"bfloat16"`.
    """
    if dtype not in ("float16", "bfloat16"):
        raise UserError(f'`dtype` must be "float16" or "bfloat16". Received: dtype={dtype!r}')
    inputs = (
        [] if sample is None else [b.x for b in batches.first_batches(model, sample, None, 32, 8)]
    )
    if inputs:
        probe.build(model, inputs[0])
    if not model.built:
        raise UserError("The model is not built. Call it on some data first, or pass `sample`.")

    unit, layers = overflows.units(model), probe.float_layers(model)
    kept = {*_named(model, keep_float32), *_output_layers(model, inputs)}
    kept |= {layer for layer in layers if unit[layer] is layer and _is_unsafe(layer)}
    half = _without(dict.fromkeys(layers, f"mixed_{dtype}"), [unit[layer] for layer in kept])
    if inputs and dtype == "float16":
        half = _without(half, overflows.layers_to_keep(model, inputs, half))

    copy = cloning.copied(model, inputs[0] if inputs else None)
    policies = {**dict.fromkeys(layers, "float32"), **overflows.without_containers(half)}
    for original, layer in zip(
        internals.all_layers(model), internals.all_layers(copy), strict=True
    ):
        if original in policies:
            layer.dtype_policy = policies[original]
    return _as_mixed_model(copy, f"mixed_{dtype}")


def _without(half: dict[keras.Layer, str], kept: Iterable[keras.Layer]) -> dict[keras.Layer, str]:
    inside = {part for layer in kept for part in internals.all_layers(layer)}
    return {layer: name for layer, name in half.items() if layer not in inside}


def _is_unsafe(layer: keras.Layer) -> bool:
    activation = getattr(getattr(layer, "activation", None), "__name__", "")
    preprocesses = type(layer).__module__.startswith("keras.src.layers.preprocessing")
    return preprocesses or isinstance(layer, _UNSAFE_CLASSES) or activation in _UNSAFE_ACTIVATIONS


def _named(model: keras.Model, wanted: Iterable[str | type]) -> list[keras.Layer]:
    paths, found = probe.layer_paths(model), []
    for item in [wanted] if isinstance(wanted, str | type) else wanted:
        if isinstance(item, type):
            found += [layer for layer in paths if isinstance(layer, item)]
        elif matches := [x for x in paths if item in (x, x.name, paths[x], type(x).__name__)]:
            found += matches
        else:
            raise UserError(
                f"`keep_float32` names {item!r}, and the model has no such layer. Pass a name "
                "that `model.summary(expand_nested=True)` shows, or a layer class."
            )
    return found


def _output_layers(model: keras.Layer, inputs: Sequence[Any] = ()) -> list[keras.Layer]:
    if not isinstance(model, keras.Model):
        return [model]
    if probe.is_container(model):
        found, pending = [], list(model.outputs)
        while pending:
            operation, arguments = internals.producer(pending.pop())
            if isinstance(operation, keras.Layer):
                found += _output_layers(operation)
            else:
                pending += arguments
        return found
    inputs = inputs or _zeros_for(model)
    if not inputs:  # without a run, the last layer to be declared is the best guess
        return [x for last in model.layers[-1:] for x in _output_layers(last)]
    calls = []
    with probe.watching(model, lambda layer, _, tensors: calls.append((layer, tensors))):
        outputs = {id(tensor) for tensor in probe.float_tensors(model(inputs[0], training=False))}
    leaves = [(layer, tensors) for layer, tensors in calls if not isinstance(layer, keras.Model)]
    direct = [layer for layer, tensors in leaves if any(id(t) in outputs for t in tensors)]
    return direct or [layer for layer, _ in leaves[-1:]]


def _zeros_for(model: keras.Model) -> list[Any]:
    shape = (model.get_build_config() or {}).get("input_shape") or ()
    is_known = len(shape) > 1 and all(isinstance(size, int) for size in shape[1:])
    return [keras.ops.zeros((1, *shape[1:]))] if is_known else []


def _as_mixed_model(model: keras.Model, policy: str) -> keras.Model:
    """Sets the model's own policy, by which `compile` decides to scale the loss."""
    if isinstance(model, keras.Sequential):
        first = model.layers[0]
        if first.compute_dtype == "float32" or not first.autocast:
            # A mixed `Sequential` narrows its inputs, also once it is saved and loaded.
            outputs = model.outputs[0] if len(model.outputs) == 1 else model.outputs
            model = keras.Model(model.inputs[0], outputs, name=model.name)
    elif not probe.is_container(model):
        # Its layers narrow what they need. Only weights of its own call for narrow inputs.
        model.autocast = bool(internals.own_weights(model))
    model.dtype_policy = policy
    return model
