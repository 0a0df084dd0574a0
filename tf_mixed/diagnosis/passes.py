"""The forward and backward passes that a diagnosis runs.

Each is traced once, and reduces its tensors to a few numbers, so that none need be kept.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, cast

import keras
import numpy as np
import tensorflow as tf

from tf_mixed import floats
from tf_mixed.compare import isolated, objectives
from tf_mixed.compare.batches import Batch
from tf_mixed.compare.objectives import Objective
from tf_mixed.compat import keras_layers
from tf_mixed.diagnosis.layer_pass import LayerPass, Point
from tf_mixed.errors import UserError
from tf_mixed.optimizers.adaptive import AdaptiveLossScaleOptimizer
from tf_mixed.optimizers.base import step_of
from tf_mixed.optimizers.gradients import values_of
from tf_mixed.optimizers.per_layer.scaler import PerLayerScaler

EXPONENT_BIAS = 127


class Range(NamedTuple):
    """Magnitudes. `largest` is inf if an entry is not finite, `smallest` if all are zero."""

    smallest: float = math.inf
    largest: float = 0.0

    def merged(self, other: Range) -> Range:
        return Range(min(self.smallest, other.smallest), max(self.largest, other.largest))


def magnitude_range(tensor: tf.Tensor) -> tf.Tensor:
    """The two numbers of a `Range`."""
    magnitudes = tf.abs(tensor)
    infinity = tf.constant(math.inf, tensor.dtype)
    smallest = tf.reduce_min(tf.where(magnitudes > 0, magnitudes, infinity))
    largest = tf.reduce_max(tf.where(tf.math.is_nan(magnitudes), infinity, magnitudes))
    return tf.maximum(tf.cast(tf.stack([smallest, largest]), tf.float32), 0.0)


def exponent_counts(tensor: tf.Tensor) -> tf.Tensor:
    """How many entries have each biased float32 exponent. Zeros fall in bin 0."""
    bits = tf.bitcast(tf.abs(tf.cast(tensor, tf.float32)), tf.int32)
    exponents = tf.reshape(tf.bitwise.right_shift(bits, 23), [-1])
    return tf.math.bincount(exponents, minlength=256, maxlength=256, dtype=tf.int64)


def histogram(counts: np.ndarray) -> dict[int, int]:
    return {int(i) + 1 - EXPONENT_BIAS: int(counts[i + 1]) for i in np.flatnonzero(counts[1:255])}


def comparison(gradient: np.ndarray, reference: np.ndarray) -> np.ndarray:
    """Sums for `Accuracy.of`, in float64 since the squares of small gradients underflow."""
    reference = reference.astype(np.float64)
    flushed = np.count_nonzero((gradient == 0) & (reference != 0))
    with np.errstate(invalid="ignore", over="ignore"):
        error = np.sum(np.square(gradient - reference))
    return np.array([error, np.sum(np.square(reference)), flushed, reference.size])


def headroom(largest: float) -> float | None:
    """By how many powers of two a value may grow before float16 overflows."""
    return math.log2(floats.FLOAT16_MAX) - math.log2(largest) if largest > 0 else None


@dataclass
class LayerRanges:
    """One layer's outputs and the gradients at them."""

    activations: Range = field(default_factory=Range)
    gradients: Range = field(default_factory=Range)
    exponents: np.ndarray = field(default_factory=lambda: np.zeros(256, np.int64))

    def add(self, other: LayerRanges) -> None:
        self.activations = self.activations.merged(other.activations)
        self.gradients = self.gradients.merged(other.gradients)
        self.exponents = self.exponents + other.exponents


class OneScalePass:
    """Forward and backward under one scale, with statistics per layer."""

    def __init__(
        self, model: keras.Model, objective: Objective, with_gradient_statistics: bool
    ) -> None:
        self._model, self._objective = model, objective
        self._with_gradients = with_gradient_statistics
        self._points: list[Point] = []  # the layers' outputs
        self._with_gradient: list[Point] = []  # those of them that have one
        self._pass = _TracedPass(self._run)

    @property
    def is_random(self) -> bool:
        return bool(self._pass.program and self._pass.program.is_random)

    def __call__(
        self, batch: Batch, scale: float
    ) -> tuple[list[Any], dict[keras.Layer, LayerRanges]]:
        """The true gradients of the weights, and the layers in the order of their calls."""
        gradients, found = self._pass(batch, tf.constant(scale, tf.float32))
        layers: dict[keras.Layer, LayerRanges] = {}
        for point, values in zip(self._points, found["activations"], strict=True):
            layers.setdefault(point.layer, LayerRanges()).add(LayerRanges(Range(*values.tolist())))
        backward = zip(self._with_gradient, found["ranges"], found["exponents"], strict=True)
        for point, values, exponents in backward:
            layers[point.layer].add(LayerRanges(Range(), Range(*values.tolist()), exponents))
        return gradients, layers

    def _run(self, batch: Batch, scale: tf.Tensor) -> tuple[list[Any], isolated.Results]:
        run = LayerPass(self._model, scale)
        run.run(self._objective, batch, lambda x: x.what == "output" and self._with_gradients)
        self._points = [point for point in run.tensors if point.what == "output"]
        self._with_gradient = list(run.at_points)
        at_outputs = list(map(values_of, run.at_points.values()))
        return [
            g if g is None else floats.times(tf.convert_to_tensor(g), 1 / scale)
            for g in run.at_weights
        ], {
            "activations": [magnitude_range(run.tensors[point]) for point in self._points],
            "ranges": list(map(magnitude_range, at_outputs)),
            "exponents": list(map(exponent_counts, at_outputs)),
        }


class _TracedPass:
    """Runs a function that returns gradients, which may be None, and other results."""

    def __init__(self, function: Callable[..., tuple[list[Any], isolated.Results]]) -> None:
        self._function = function
        self._is_given: list[bool] = []
        self.program: isolated.Program | None = None

    def __call__(self, *arguments: Any) -> tuple[list[Any], dict[str, list[np.ndarray]]]:
        if not (self.program and self.program.serves(*arguments)):
            self.program = isolated.Program(self._trace, *arguments, earlier=self.program)
        try:
            found = self.program.run(None, *arguments, with_python=True)
        except isolated.EffectError as error:
            raise UserError(
                f"A diagnosis would change the model: {error}. Pass one of its parts."
            ) from None
        gradients = iter(found["gradients"])
        return [next(gradients) if is_given else None for is_given in self._is_given], found

    def _trace(self, *arguments: Any) -> isolated.Results:
        gradients, others = self._function(*arguments)
        self._is_given = [gradient is not None for gradient in gradients]
        return {
            "gradients": [tf.convert_to_tensor(g) for g in gradients if g is not None],
            **others,
        }


class _NoUpdate(keras.Optimizer):
    def apply(self, grads: Any, trainable_variables: Any = None) -> None:
        pass


class PerLayerPass:
    """Forward and backward under `AdaptiveLossScaleOptimizer`, which learns but updates nothing."""

    def __init__(self, model: keras.Model, objective: Objective, outer_scale: float) -> None:
        self._model, self._objective, self._weights = model, objective, objectives.weights_of(model)
        self._state: list[tf.Variable] = []  # the optimizer's, of which a run changes only copies

        def noting(create: Callable[..., tf.Variable], **settings: Any) -> tf.Variable:
            self._state.append(create(**settings))
            return self._state[-1]

        with tf.variable_creator_scope(noting):
            self.optimizer = AdaptiveLossScaleOptimizer(_NoUpdate(0.0), outer_scale)
            self.optimizer.build(self._weights)
        self._pass = _TracedPass(self._run)

    @property
    def fallback_ops(self) -> tuple[str, ...]:
        return cast(PerLayerScaler, step_of(self.optimizer).scaler).fallback_ops

    def __call__(self, batch: Batch) -> list[Any]:
        gradients, found = self._pass(batch)
        for variable, value in zip(self._state, found["state"], strict=True):
            variable.assign(value)
        verdict = tf.constant(0.0 if are_finite(gradients) else np.nan)
        self.optimizer.apply_unscaled([verdict], self._weights[:1])
        return gradients

    def _run(self, batch: Batch) -> tuple[list[Any], isolated.Results]:
        def scaled(batch: Batch) -> tuple[list[tf.Tensor], list[objectives.Term]]:
            terms = self._objective(batch)[1]
            return [], [term._replace(loss=self.optimizer.scale_loss(term.loss)) for term in terms]

        (run := LayerPass(self._model, 1.0)).run(scaled, batch, lambda _: False)
        gradients = self.optimizer.unscale_gradients(run.at_weights)
        return gradients, {"state": [variable.read_value() for variable in self._state]}


def are_finite(gradients: Sequence[np.ndarray | None]) -> bool:
    return all(np.isfinite(gradient).all() for gradient in gradients if gradient is not None)


def owners(model: keras.Model) -> list[keras.Layer]:
    """The layer of each trainable weight."""
    owner = {id(w): x for x in keras_layers.all_layers(model) for w in keras_layers.own_weights(x)}
    return [owner[id(weight)] for weight in model.trainable_weights]
