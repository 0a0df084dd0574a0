"""`autocast` and `autocast_summary`."""

from __future__ import annotations

import contextlib
import functools
import os
import warnings
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

import keras
import tensorflow as tf

from tf_mixed import progress, transactions
from tf_mixed.autocasting import (
    announcing,
    arguments,
    marking,
    occasions,
    payoff,
    rerunning,
    summary,
)
from tf_mixed.autocasting.check import samples, schedule
from tf_mixed.autocasting.delayed import retaking
from tf_mixed.autocasting.recomputation import blocks
from tf_mixed.autocasting.weights import storage, widening
from tf_mixed.compare import layer_names, probe
from tf_mixed.compat import keras_layers, tf_traces
from tf_mixed.errors import UserError
from tf_mixed.fit import guards, hooks
from tf_mixed.optimizers import stand_ins
from tf_mixed.optimizers.base import step_of, wrappers_of

Model = TypeVar("Model", bound=keras.Layer)
_PRODUCTS = "TF_MIXED_PRODUCTS"


def autocast(
    model: Model,
    sample: Any = None,
    dtype: Any = "float16",
    *,
    keep_float32: Iterable[str | type] = (),
    recompute: bool | Iterable[str | type] = False,
    check: bool = True,
    products: str | None = None,
) -> Model:
    """Has a float32 model run its matrix products and convolutions in float16, and returns it.

    Each operand is scaled by a power of two, so that no product overflows, forward or backward.
    All other ops, the weights, and every tensor that the model's code sees stay float32. No loss
    scale is needed. Now and then, `fit`, `evaluate`, `predict` and their forms for one batch
    compare the model with float32, and move products whose rounding does harm to float32.

    Args:
        model: A Keras model or layer under the `"float32"` policy, built or not, quantized or not.
            Or a built one under `"float16"` or `"bfloat16"`. That computes in the same way from now
            on. Its frozen weights stay in 16 bits, and the others become float32 as they train.
        sample: Data as for `fit`, with targets or without. It builds the model, which is then
            compared with float32 at once, on up to 256 examples.
        dtype: `"float16"` or `"bfloat16"`, by name or as TensorFlow's or NumPy's type. `"float32"`
            turns it off.
        keep_float32: Layers to leave as they are, by name or class, with the layers in them. The
            choice lasts when a model around this one is given to `autocast`.
        recompute: True has the backward pass compute the activations of the model's repeated
            blocks again, so that it keeps only their inputs. That saves memory, and takes about a
            third more arithmetic. Or the blocks, as for `keep_float32`. The gradients are the same.
        check: False turns those comparisons off, but for that on the `sample`.
        products: Which of them run in float16. `"auto"` takes those that gain on this GPU, and on a
            CPU all, unless a large model predicts. `"gpu"` chooses on a CPU as on a T4 or a V100.
            `"all"` takes even those that gain nothing. The default is the environment variable
            `TF_MIXED_PRODUCTS`, or else `"auto"`.
    """
    if not isinstance(model, keras.Layer):
        raise TypeError(f"`model` must be a Keras model or layer. Received: {type(model).__name__}")
    dtype = _dtype_name(dtype)
    if not isinstance(check, bool):
        raise TypeError(f"`check` must be True or False. Received: check={check!r}")
    products = os.environ.get(_PRODUCTS) or "auto" if products is None else products
    if products not in payoff.CHOICES:
        raise UserError(
            f'`products`, or else {_PRODUCTS}, must be "auto", "gpu" or "all". '
            f"Received: {products!r}"
        )
    if not isinstance(keep_float32, str | type):
        keep_float32 = list(keep_float32)
    if isinstance(recompute, Iterable) and not isinstance(recompute, str):
        recompute = list(recompute)
    is_tried = sample is not None and probe.has_call(model)
    with transactions.undone(only_on_error=True), progress.shown("autocast"):
        mark = functools.partial(_mark, model, dtype, keep_float32, recompute, check, products)
        if is_tried and model.built and widening.narrow_layers(model):
            mark()  # reading the sample may run the model, which in 16 bits could fail
        data = samples.read(model, sample) if is_tried else []
        if first := is_tried and samples.first_batch(model, data):
            probe.build(model, first.x)
        mark()
        if first and dtype == "float16" and (message := samples.check(model, data, first)):
            warnings.warn(message, stacklevel=2)
        if first:
            samples.trace_for_summary(model, data, first)
    tf_traces.retrace_users_of(model.weights)
    for layer in keras_layers.all_layers(model):  # any of them may be part of another model
        hooks.extend(layer, _EXTENSION)
    return model


def repeat(calls: Mapping[keras.Layer, arguments.Arguments]) -> None:
    """Makes the calls that `arguments.of` has described. Outer layers must come first."""
    for layer, own in calls.items():
        if "dtype" in own:
            how = {name: own[name] for name in ("dtype", "check", "products")}
            for name in ("keep_float32", "recompute"):
                inside = keras_layers.all_layers(layer)[1:]
                how[name] = [x for x in inside if name in calls.get(x, ())]
            autocast(layer, **how)


def _prepare_function(model: keras.Model, name: str) -> None:
    if name == guards.TRAIN:
        storage.promote_trained(model)
        is_on = marking.is_on(model)
        if is_on:
            stand_ins.attach(model)
        for wrapper in wrappers_of(model):
            step_of(wrapper).scaler.demand.is_under_autocast = is_on
        retaking.attach(model)
    else:
        rerunning.attach(model, name)
    if not isinstance(guard := hooks.guard_of(model, name), occasions.Occasions):
        if not marking.is_on(model):
            return
        hooks.set_guard(model, name, guard := occasions.Occasions(name, bool(model.jit_compile)))
    guard.check = schedule.for_function(model, name, guard.check)


_EXTENSION = hooks.Extension(_prepare_function, announcing.add_to)


def _mark(
    model: keras.Layer, dtype: str, keep_float32: Any, recompute: Any, check: bool, products: str
) -> None:
    chosen, recomputed = layer_names.named(model, keep_float32), blocks.chosen(model, recompute)
    if dtype != "float32":
        _check_policies(model)
        widening.widen(model)
    has_frozen = any(not weight.trainable for weight in storage.stored_weights(model))
    if has_frozen and storage.is_cheap_to_promote(model):
        storage.promote_trained(model)
    marking.set_dtype(model, dtype, chosen, check, products, recomputed)


def _dtype_name(dtype: Any) -> str:
    with contextlib.suppress(TypeError, ValueError):
        if (name := tf.as_dtype(dtype).name) in ("float16", "bfloat16", "float32"):
            return str(name)
    raise UserError(
        f'`dtype` must be "float16", "bfloat16" or "float32". Received: dtype={dtype!r}'
    )


def _check_policies(model: keras.Layer) -> None:
    for layer in keras_layers.all_layers(model):
        if layer.compute_dtype in storage.DTYPES and layer.variable_dtype not in storage.DTYPES:
            raise UserError(
                f"`autocast` takes no mixed policy, and '{layer.name}' has the policy "
                f"{keras_layers.own_policy(layer).name!r}. Build the model without "
                "`keras.mixed_precision.set_global_policy`, and load the same weights into it."
            )


def autocast_summary(model: keras.Layer) -> str:
    """A table of the products of `model`, with the types that they had when it last ran.

    It has a row for each product, in the forward pass of one call, and says what the backward pass
    does for it. The last line counts them. After `fit` it describes training, and not validation.
    """
    return summary.of(model, marking.marks_in(model))
