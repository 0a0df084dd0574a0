"""`to_mixed`."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Sequence
from typing import Any

import keras

from tf_mixed import progress
from tf_mixed.compare import batches, layer_names, objectives, probe
from tf_mixed.compare.batches import Batch
from tf_mixed.compat import keras_layers, keras_models, keras_optimizers
from tf_mixed.diagnosis import copying, findings, layer_policies, trials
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

    half = layer_policies.of_to_mixed(
        model, layer_names.named(model, keep_float32), inputs, f"mixed_{dtype}"
    )
    if data and dtype == "float16":
        with progress.shown("to_mixed"):
            progress.stage("trying layers in float32")
            half = layer_policies.without(half, _needed(model, half, data))

    copies = copying.copies_of(model, inputs[0] if inputs else None)
    for original, policy in {**dict.fromkeys(probe.float_layers(model), "float32"), **half}.items():
        if original in copies:
            probe.set_policy(copies[original], policy)
    return _as_mixed_model(copies[model], f"mixed_{dtype}")


def _needed(
    model: keras.Model, half: layer_policies.Policies, data: Sequence[Batch]
) -> list[keras.Layer]:
    if probe.has_call(model):
        training = objectives.through_call(model, objectives.any_loss(model))
        modes = [training, objectives.through_call(model, None, training=False)]
    else:
        modes = [training := objectives.through_train_step(model)]
    runs = [(mode, b, b is data[0] and mode is training) for b in data for mode in modes]
    choices = layer_policies.find_layers_to_keep(model, half, runs, as_copy=True)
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
        model.autocast = layer_policies.narrows_inputs(model)
    keras_layers.set_own_policy(model, keras.DTypePolicy(policy))
    # KerasHub's tasks compile themselves, and did so in float32, without a loss scale.
    optimizer = keras_models.compiled_with(model, "optimizer")
    if (
        policy == "mixed_float16"
        and optimizer
        and keras_optimizers.innermost(optimizer) is optimizer
    ):
        keras_models.replace_optimizer(model, keras.optimizers.LossScaleOptimizer(optimizer))
    return model
