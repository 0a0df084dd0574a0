"""The one forward and backward pass that sees every layer, in a graph or eagerly."""

from __future__ import annotations

import collections
import contextlib
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from tf_mixed.compare import objectives, probe
from tf_mixed.compare.batches import Batch


class Point(NamedTuple):
    """A place where two runs of a model can be compared."""

    layer: keras.Layer
    what: str  # "input", "output", "weights", "loss", or the type of an op
    backward: bool
    repeat: int  # how many such points came before it
    shape: tuple[int, ...] = ()  # of an op's result, which tells more ops apart


class LayerPass:
    """Runs an objective. Each of its terms gets a forward pass of its own, as cuDNN demands.

    Attributes:
        tensors: The inputs and outputs of the layers, in the order of the forward pass. They are
            kept only for a backward pass.
        at_weights: The gradient of each trainable weight, or None.
        at_points: The gradients at `tensors`, for those that were asked for and have one.
        stack: The model, and the layers that are running.
        is_backward: Whether a backward pass is running.
        is_repeat: Whether the forward pass is running again, for a further term.
    """

    def __init__(self, model: keras.Model, scale: Any = None) -> None:
        """`scale` is that of the backward pass, and None leaves that out."""
        self.model, self.scale = model, scale
        self.tensors: dict[Point, tf.Tensor] = {}
        self.at_weights: list[Any] = [None] * len(model.trainable_weights)
        self.at_points: dict[Point, Any] = {}
        self.stack = [model]
        self.is_backward = self.is_repeat = False
        self._counts = collections.Counter[Point]()

    def run(
        self,
        objective: objectives.Objective,
        batch: Batch,
        is_wanted: Callable[[Point], bool] = lambda _: True,
    ) -> None:
        for number in itertools.count():
            self.is_backward, self.is_repeat = False, bool(number)
            self._counts.clear()
            with self.watching():
                # A recurrent layer in a function has gradients only under a persistent tape.
                with tf.GradientTape(True, self.scale is not None) as tape:
                    outputs, terms = objective(batch)
                self._note_all(self.model, "output", outputs)
                self._note_all(self.model, "loss", [term.loss for term in terms])
                if self.scale is not None and terms:
                    self._backward(tape, terms[number], list(filter(is_wanted, self.tensors)))
            if self.scale is None or number + 1 >= len(terms):
                return

    def watching(self) -> contextlib.AbstractContextManager[keras.StatelessScope]:
        # A layer that runs in the backward pass is being recomputed, and was seen already.
        return probe.watching(
            self.model,
            lambda layer, _, outputs: None if self.is_backward else self.leave(layer, outputs),
            lambda layer, inputs: None if self.is_backward else self.enter(layer, inputs),
        )

    def _backward(self, tape: tf.GradientTape, term: objectives.Term, points: list[Point]) -> None:
        self.is_backward, tensors = True, [self.tensors[point] for point in points]
        sources = {id(source): source for source in (*term.weights, *tensors)}
        seed = tf.ones_like(term.loss) * tf.cast(self.scale, term.loss.dtype)
        gradients = tape.gradient(term.loss, list(sources.values()), seed)
        found = dict(zip(sources, gradients, strict=True))
        for index, weight in enumerate(objectives.weights_of(self.model)):
            self.at_weights[index] = _sum(self.at_weights[index], found.get(id(weight)))
        for point, tensor in zip(points, tensors, strict=True):
            if found[id(tensor)] is not None:
                self.at_points[point] = _sum(self.at_points.get(point), found[id(tensor)])

    def enter(self, layer: keras.Layer, inputs: list[tf.Tensor]) -> None:
        self.stack.append(layer)
        self._note_all(layer, "input", inputs)

    def leave(self, layer: keras.Layer, outputs: list[tf.Tensor]) -> None:
        self.stack.pop()
        self._note_all(layer, "output", outputs)

    def note(self, point: Point, tensor: tf.Tensor) -> None:
        if point.what != "loss" and self.scale is not None:
            self.tensors[point] = tensor

    def _note_all(self, layer: keras.Layer, what: str, tensors: list[tf.Tensor]) -> None:
        for tensor in tensors:
            self.note(numbered(Point(layer, what, False, 0), self._counts), tensor)


def numbered(point: Point, counts: collections.Counter[Point]) -> Point:
    counts[point] += 1
    return point._replace(repeat=counts[point] - 1)


def _sum(first: Any, second: Any) -> Any:
    if first is None or second is None:
        return second if first is None else first
    return tf.add(first, second)
