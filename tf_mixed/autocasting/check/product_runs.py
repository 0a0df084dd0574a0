"""Runs a model under `autocast` with chosen products in float16, and compares two such runs.

A run is eager, so that no choice needs a compilation. It leaves all state as it was.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass, field
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_mixed import floats, scopes
from tf_mixed.autocasting import handling
from tf_mixed.autocasting.decisions import ProductId
from tf_mixed.autocasting.handling import Multiply
from tf_mixed.compare import eager, objectives, probe, sampling
from tf_mixed.compare.batches import Batch
from tf_mixed.compat import keras_layers
from tf_mixed.graph import axes as labelling
from tf_mixed.graph.call import Call
from tf_mixed.optimizers.gradients import values_of

_OF_PRODUCT, _OF_GRADIENT, _OF_OUTPUT = 2**10, 2**12, 2**18  # the entries that are compared
_NOISE = 2.0**-9  # about twice the error that a few float16 products leave in an output
_NEARLY_ZERO = 0.03  # of the median layer's gradient


@dataclass
class Run:
    # The products that may be narrow, with their ops.
    products: dict[ProductId, str] = field(default_factory=dict)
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
    narrow: Container[ProductId] | None,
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
        product: ProductId, call: Call, in_float32: Multiply, in_float16: Multiply | None
    ) -> tf.Tensor:
        if in_float16:
            result.products[product] = call.op_type
        if in_float16 and (narrow is None or product in narrow):
            value = in_float16()
            value = value if share == 1 else (wide := in_float32()) + share * (value - wide)
        else:
            value = in_float32()
        if tf.executing_eagerly() and is_forward:
            result.path += [
                sampling.sample(tensor, _OF_PRODUCT) for tensor in (call.operands[0], value)
            ]
            terms = (axes := labelling.of(call)) and labelling.terms(call, axes)
            result.result_bytes += value.shape.num_elements() * value.dtype.size
            result.terms += value.shape.num_elements() * (terms or 1)
        return value

    with (
        eager.without_effects(),
        probe.watching(model) as state,
        _outputs_noted(model, result, noise),
        handling.on_trial(multiply),
    ):
        # A recurrent layer in a function has gradients only under a tape that is persistent.
        tape = tf.GradientTape(persistent=True)
        with tape if backward else contextlib.nullcontext():
            _, terms = objective(batch)
        losses = [*(term.loss for term in terms), *state.losses]
        result.losses = [sampling.sample(floats.widened(loss), _OF_OUTPUT) for loss in losses]
        if backward:
            is_forward = False  # a quantized layer's gradient is a product of its own
            weights = objectives.weights_of(model)
            found = objectives.gradients(tape, terms, weights)[0]
            result.gradients = _by_layer(model, dict(zip(map(id, weights), found, strict=True)))
    return result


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
        result.outputs.append(values := sampling.sample(output, _OF_OUTPUT))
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
            parts = [
                sampling.sample(t, _OF_GRADIENT) * f for t, f in zip(tensors, factors, strict=True)
            ]
            found[layer] = np.concatenate(parts)
    return found


def gradient_errors(found: Run, exact: Run) -> dict[keras.Layer, float]:
    sizes = [size for g in exact.gradients.values() if 0 < (size := sampling.rms(g)) < math.inf]
    least = _NEARLY_ZERO * float(np.median(sizes)) if sizes else 0.0
    pairs = exact.gradients.items()
    return {x: sampling.error(found.gradients.get(x, np.zeros_like(g)), g, least) for x, g in pairs}


def enlarged(found: Run, exact: Run, factor: float) -> Run:
    """With `factor` times its gradients' errors."""
    pairs = ((x, g, found.gradients.get(x, g)) for x, g in exact.gradients.items())
    return dataclasses.replace(found, gradients={x: g + factor * (f - g) for x, g, f in pairs})
