"""`autocast` and `autocast_summary`."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable
from typing import Any, TypeVar

import keras
import tensorflow as tf

from tf_mixed import internals
from tf_mixed.casting import marking, summary
from tf_mixed.diagnosis import batches, keeping, objectives, probe, trials
from tf_mixed.errors import UserError

Model = TypeVar("Model", bound=keras.Layer)


def autocast(
    model: Model,
    sample: Any = None,
    dtype: Any = "float16",
    *,
    keep_float32: Iterable[str | type] = (),
) -> Model:
    """Has a float32 model run its matrix products and convolutions in float16, and returns it.

    Each operand is scaled by a power of two, so that no product overflows, forward or backward.
    All other ops, the weights, and every tensor that the model's code sees stay float32. No loss
    scale is needed.

    Args:
        model: A Keras model or layer under the `"float32"` policy, built or not.
        sample: Inputs, as arrays or a batched `tf.data.Dataset`. They build the model, and a layer
            whose rounding visibly changes the outputs for the first 8 examples, or the first batch,
            stays in float32.
        dtype: `"float16"` or `"bfloat16"`, by name or as TensorFlow's or NumPy's type. `"float32"`
            turns it off.
        keep_float32: Layers to leave as they are, by name or class, with the layers in them.
    """
    if not isinstance(model, keras.Layer):
        raise TypeError(f"`model` must be a Keras model or layer. Received: {type(model).__name__}")
    dtype = _dtype_name(dtype)
    is_tried = sample is not None and probe.has_call(model)
    data = batches.first_batches(model, sample, None, 8, 1) if is_tried else []
    for batch in data:
        probe.build(model, batch.x)
    if dtype != "float32":
        _check_policies(model)
    raw = [layer for layer in internals.all_layers(model) if internals.is_preprocessing(layer)]
    kept = dict.fromkeys(raw, "it preprocesses")
    kept |= dict.fromkeys(keeping.named(model, keep_float32), "it is in `keep_float32`")
    with marking.undone_on_error(model):
        marking.set_dtype(model, dtype, kept)
        if data and dtype == "float16":
            _keep_what_rounding_harms(model, data[0], kept)
        elif data:
            with probe.watching(model):
                objectives.through_call(model, None)(data[0])
    return model


def _dtype_name(dtype: Any) -> str:
    with contextlib.suppress(TypeError, ValueError):
        if (name := tf.as_dtype(dtype).name) in ("float16", "bfloat16", "float32"):
            return str(name)
    raise UserError(
        f'`dtype` must be "float16", "bfloat16" or "float32". Received: dtype={dtype!r}'
    )


def _check_policies(model: keras.Layer) -> None:
    for layer in internals.all_layers(model):
        if layer.compute_dtype in ("float16", "bfloat16"):
            raise UserError(
                f"`autocast` takes a float32 model, and '{layer.name}' has the policy "
                f"{layer.dtype_policy.name!r}. Build the model without "
                "`keras.mixed_precision.set_global_policy`, and load the same weights into it."
            )


def _keep_what_rounding_harms(
    model: keras.Layer, batch: batches.Batch, kept: dict[keras.Layer, str]
) -> None:
    objective = objectives.through_call(model, None)
    these = trials.Trials(model, objective, batch, marking.forced_to_float32, backward=False)
    owner = {x: x for x in internals.all_layers(model) if not probe.is_container(x)}
    if harmed := trials.layers_in(trials.find_layers_to_keep(these, [], owner)):
        marking.set_dtype(
            model, "float16", dict.fromkeys(harmed, "rounding harmed the sample") | kept
        )
        with probe.watching(model):
            objective(batch)


def autocast_summary(model: keras.Layer) -> str:
    """A table of the products that `model` has run since `autocast`, with their types.

    It has a row for each product, in the forward pass of one call, and says what the backward pass
    does for it. The last line counts them.
    """
    paths = {model: model.name, **probe.layer_paths(model)}
    return summary.table([(paths[x], product) for x in paths for product in marking.products_of(x)])
