"""Runs a model under `autocast` with chosen products in float16, and compares two such runs.

A run is eager, so that no choice needs a compilation. It leaves all state as it was.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
import random
from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass, field
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_mixed import floats, scopes
from tf_mixed.autocasting import handling
from tf_mixed.autocasting.handling import Product, Way
from tf_mixed.compare import eager, objectives, probe
from tf_mixed.compare.batches import Batch
from tf_mixed.compat import keras_layers, tf_tapes
from tf_mixed.diagnosis import recording
from tf_mixed.graph import axes as labelling
from tf_mixed.graph.call import Call
from tf_mixed.optimizers.gradients import values_of

_OF_PRODUCT, _OF_GRADIENT, _OF_OUTPUT = 2**10, 2**12, 2**18  # the entries that are compared
_NOISE = 2.0**-9  # about twice the error that a few float16 products leave in an output
_FILLER = 1e4  # a value this large, and this far above the small ones, may be a mask
_NEARLY_ZERO = 0.03  # of the median layer's gradient
NOT_FINITE = 1e3  # stands for the error of such a value


@dataclass
class Run:
    products: dict[Product, str] = field(default_factory=dict)  # that may be narrow, with their ops
    path: list[np.ndarray] = field(default_factory=list)  # each product's first operand and result
    outputs: list[np.ndarray] = field(default_factory=list)
    losses: list[np.ndarray] = field(default_factory=list)
    gradients: dict[keras.Layer, np.ndarray] = field(default_factory=dict)
    result_bytes: int = 0  # of the products
    terms: int = 0  # that they sum


def run(
    model: keras.Layer,
    objective: objectives.Objective,
    batch: Batch,
    narrow: Container[Product] | None,
    backward: bool = False,
    share: float = 1.0,
    noise: int | None = None,
) -> Run:
    """Runs the objective.

    Args:
        model: Under `autocast`.
        objective: What to run.
        batch: What to run it on.
        narrow: The products to run in float16. None stands for all that are not kept in float32.
        backward: Whether to find the gradients too.
        share: How much of each product's rounding error to leave in.
        noise: If given, the seed of noise that is added to the outputs, as ordinary rounding would.
    """
    result, is_forward = Run(), True

    def multiply(
        product: Product, call: Call, in_float32: Way, in_float16: Way | None
    ) -> tf.Tensor:
        if in_float16:
            result.products[product] = call.op_type
        if in_float16 and (narrow is None or product in narrow):
            value = in_float16()
            value = value if share == 1 else (wide := in_float32()) + share * (value - wide)
        else:
            value = in_float32()
        if tf.executing_eagerly() and is_forward:
            result.path += [sample(tensor, _OF_PRODUCT) for tensor in (call.operands[0], value)]
            terms = (axes := labelling.of(call)) and labelling.terms(call, axes)
            result.result_bytes += value.shape.num_elements() * value.dtype.size
            result.terms += value.shape.num_elements() * (terms or 1)
        return value

    with (
        without_effects(),
        probe.watching(model) as state,
        _outputs_noted(model, result, noise),
        handling.on_trial(multiply),
    ):
        # A recurrent layer in a function has gradients only under a tape that is persistent.
        tape = tf.GradientTape(persistent=True)
        with tape if backward else contextlib.nullcontext():
            _, terms = objective(batch)
        losses = [*(term.loss for term in terms), *state.losses]
        result.losses = [sample(floats.widened(loss), _OF_OUTPUT) for loss in losses]
        if backward:
            is_forward = False  # a quantized layer's gradient is a product of its own
            weights = objectives.weights_of(model)
            found = objectives.gradients(tape, terms, weights)[0]
            result.gradients = _by_layer(model, dict(zip(map(id, weights), found, strict=True)))
    return result


@contextlib.contextmanager
def without_effects() -> Iterator[None]:
    """Keras's stateless scope does not cover TensorFlow's own variables, nor other generators."""
    of_python, of_numpy = random.getstate(), np.random.get_state()
    try:
        with (
            eager.variables_restored(),
            eager.on_first_replica(),
            eager.functions_run_eagerly(),
            recording.fixed_noise(),
        ):
            yield
    finally:
        random.setstate(of_python)
        np.random.set_state(of_numpy)


@contextlib.contextmanager
def _outputs_noted(model: keras.Layer, result: Run, noise: int | None) -> Iterator[None]:
    """The outputs are the model's, or those of its parts if a step calls these itself."""
    running: list[keras.Layer] = []
    draws = np.random.default_rng(noise)

    def note(output: Any) -> Any:
        if not (isinstance(output, tf.Tensor) and tf.executing_eagerly()):
            return output
        if not (output.dtype.is_floating or output.dtype.is_integer or output.dtype.is_bool):
            return output
        result.outputs.append(values := sample(output, _OF_OUTPUT))
        if noise is None or output.dtype != tf.float32:
            return output
        finite = values[np.isfinite(values)]
        size = tf.minimum(tf.abs(output), np.std(finite) if finite.size > 1 else math.inf)
        return output + tf.stop_gradient(size) * _NOISE * draws.standard_normal(output.shape, "f4")

    def noting(layer: keras.Layer, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        running.append(layer)
        try:
            outputs = call(*args, **kwargs)
        finally:
            running.pop()
        return outputs if running else keras.tree.map_structure(note, outputs)

    with contextlib.ExitStack() as stack:
        for layer in (model, *keras_layers.child_layers(model)):
            name = keras_layers.method_that_runs(layer)
            wrapper = functools.partial(noting, layer, getattr(layer, name))
            stack.enter_context(scopes.shadowed(layer, name, wrapper))
        yield


def sample(tensor: tf.Tensor, most: int) -> np.ndarray:
    """The same entries of every tensor of this size. Only those leave the device."""
    with tf_tapes.not_recorded():
        flat = tf.reshape(tensor, [-1])
        values = (flat if len(flat) <= most else tf.gather(flat, _places(len(flat), most))).numpy()
    return np.asarray(values, "float64" if tensor.dtype.is_floating else None)


@functools.lru_cache(256)
def _places(size: int, count: int) -> np.ndarray:
    return np.random.default_rng(0).integers(0, size, count)


def _by_layer(model: keras.Layer, of_weight: dict[int, Any]) -> dict[keras.Layer, np.ndarray]:
    """A layer's weights go together: a bias alone may rightly have next to no gradient."""
    found = {}
    for layer in keras_layers.all_layers(model):
        own = (of_weight.get(id(weight.value)) for weight in keras_layers.own_weights(layer))
        if tensors := [values_of(gradient) for gradient in own if gradient is not None]:
            sizes = [max(tensor.shape.num_elements(), 1) for tensor in tensors]
            counts = [min(size, _OF_GRADIENT) for size in sizes]
            # With these factors, the root mean square is that of all the entries.
            factors = np.sqrt(np.divide(sizes, counts) * np.sum(counts) / np.sum(sizes))
            parts = [sample(t, _OF_GRADIENT) * f for t, f in zip(tensors, factors, strict=True)]
            found[layer] = np.concatenate(parts)
    return found


def error(found: np.ndarray, exact: np.ndarray, least: float = 0.0) -> float:
    """The relative error where `exact` is finite, with a root mean square of at `least` that.

    For whole numbers it is the share that differs, less one: a near tie may go either way.
    """
    if found.shape != exact.shape:
        return 1.0
    if exact.dtype.kind != "f":
        return max(int(np.count_nonzero(found != exact)) - 1, 0) / max(exact.size, 1)
    found, exact = found[is_finite := np.isfinite(exact)], exact[is_finite]
    if not np.isfinite(found).all():
        return NOT_FINITE
    if not (sizes := np.abs(exact)).any():
        return 0.0
    # A filler such as -1e9 would hide the error in all the real values.
    is_real = sizes < _FILLER * max(float(np.percentile(sizes[sizes > 0], 10)), 1)
    pairs = ((found, exact), (found[is_real], exact[is_real]))
    return min(NOT_FINITE, max(rms(f - e) / max(rms(e), least) for f, e in pairs))


def gradient_errors(found: Run, exact: Run) -> dict[keras.Layer, float]:
    sizes = [size for g in exact.gradients.values() if 0 < (size := rms(g)) < math.inf]
    least = _NEARLY_ZERO * float(np.median(sizes)) if sizes else 0.0
    pairs = exact.gradients.items()
    return {x: error(found.gradients.get(x, np.zeros_like(g)), g, least) for x, g in pairs}


def enlarged(found: Run, exact: Run, factor: float) -> Run:
    """With `factor` times its gradients' errors."""
    pairs = ((x, g, found.gradients.get(x, g)) for x, g in exact.gradients.items())
    return dataclasses.replace(found, gradients={x: g + factor * (f - g) for x, g, f in pairs})


def rms(values: np.ndarray) -> float:
    return math.sqrt(np.mean(np.square(values))) if values.size else 0.0
