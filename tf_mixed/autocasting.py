"""`autocast` and `autocast_summary`."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Iterable
from typing import Any, TypeVar

import keras
import tensorflow as tf

from tf_mixed import internals, progress
from tf_mixed.casting import marking, summary
from tf_mixed.diagnosis import keeping, objectives, probe, product_check, samples
from tf_mixed.errors import UserError

Model = TypeVar("Model", bound=keras.Layer)


def autocast(
    model: Model,
    sample: Any = None,
    dtype: Any = "float16",
    *,
    keep_float32: Iterable[str | type] = (),
    check: bool = True,
) -> Model:
    """Has a float32 model run its matrix products and convolutions in float16, and returns it.

    Each operand is scaled by a power of two, so that no product overflows, forward or backward.
    All other ops, the weights, and every tensor that the model's code sees stay float32. No loss
    scale is needed. Now and then, `fit` compares the model with float32, and moves products whose
    rounding does harm to float32.

    Args:
        model: A Keras model or layer under the `"float32"` policy, built or not.
        sample: Data as for `fit`, with targets or without. It builds the model, which is then
            compared with float32 at once, on up to 256 examples.
        dtype: `"float16"` or `"bfloat16"`, by name or as TensorFlow's or NumPy's type. `"float32"`
            turns it off.
        keep_float32: Layers to leave as they are, by name or class, with the layers in them.
        check: False turns the comparisons during training off.
    """
    if not isinstance(model, keras.Layer):
        raise TypeError(f"`model` must be a Keras model or layer. Received: {type(model).__name__}")
    dtype = _dtype_name(dtype)
    if not isinstance(check, bool):
        raise TypeError(f"`check` must be True or False. Received: check={check!r}")
    is_tried = sample is not None and probe.has_call(model)
    data = samples.read(model, sample) if is_tried else []
    if first := is_tried and samples.first_batch(model, data):
        probe.build(model, first.x)
    if dtype != "float32":
        _check_policies(model)
    raw = [layer for layer in internals.all_layers(model) if internals.is_preprocessing(layer)]
    kept = dict.fromkeys(raw, "it preprocesses")
    kept |= dict.fromkeys(keeping.named(model, keep_float32), "it is in `keep_float32`")
    with marking.undone(model, only_on_error=True), progress.shown("autocast"):
        marking.set_dtype(model, dtype, kept, check)
        if first and dtype == "float16" and (outcomes := samples.check(model, data, first)):
            warnings.warn(product_check.message(model, outcomes), stacklevel=2)
        if first:
            with probe.watching(model):  # for the summary
                objectives.through_call(model, None)(first)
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


def autocast_summary(model: keras.Layer) -> str:
    """A table of the products that `model` has run since `autocast`, with their types.

    It has a row for each product, in the forward pass of one call, and says what the backward pass
    does for it. The last line counts them.
    """
    paths = probe.paths_with_model(model)
    return summary.table([(paths[x], product) for x in paths for product in marking.products_of(x)])
