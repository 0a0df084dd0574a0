"""The one forward and backward pass that sees every layer, in a graph or eagerly."""

from __future__ import annotations

import collections
import contextlib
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
    """Within `watching`, call `forward` once, and then `backward` for any number of scales.

    Attributes:
        tensors: The inputs and outputs of the layers, in the order of the forward pass. They are
            kept only if it `goes_backward`.
        stack: The model, and the layers that are running.
        scale: That of the latest backward pass, or None before the first.
    """

    def __init__(self, model: keras.Model, goes_backward: bool = True) -> None:
        self.model, self._goes_backward = model, goes_backward
        self.tensors: dict[Point, tf.Tensor] = {}
        self.stack = [model]
        self.scale: Any = None
        self.counts: collections.Counter[Point] = collections.Counter()

    def watching(self) -> contextlib.AbstractContextManager[keras.StatelessScope]:
        # A layer that runs in the backward pass is being recomputed, and was seen already.
        return probe.watching(
            self.model,
            lambda layer, _, outputs: self.leave(layer, outputs) if self.scale is None else None,
            lambda layer, inputs: self.enter(layer, inputs) if self.scale is None else None,
        )

    def forward(self, objective: objectives.Objective, batch: Batch) -> None:
        self._tape = tf.GradientTape(persistent=True, watch_accessed_variables=self._goes_backward)
        with self._tape:
            outputs, self._terms = objective(batch)
        self._note_all(self.model, "output", outputs)
        self._note_all(self.model, "loss", [term.loss for term in self._terms])

    def backward(self, scale: Any, points: list[Point]) -> tuple[list[Any], list[Any]]:
        """The gradients of the trainable weights, and those at `points`, all times `scale`."""
        self.scale, weights = scale, objectives.weights_of(self.model)
        tensors = [self.tensors[point] for point in points]
        return objectives.gradients(self._tape, self._terms, weights, tensors, scale)

    def enter(self, layer: keras.Layer, inputs: list[tf.Tensor]) -> None:
        self.stack.append(layer)
        self._note_all(layer, "input", inputs)

    def leave(self, layer: keras.Layer, outputs: list[tf.Tensor]) -> None:
        self.stack.pop()
        self._note_all(layer, "output", outputs)

    def note(self, point: Point, tensor: tf.Tensor) -> None:
        if point.what != "loss" and self._goes_backward:
            self.tensors[point] = tensor

    def numbered(self, point: Point) -> Point:
        self.counts[point] += 1
        return point._replace(repeat=self.counts[point] - 1)

    def _note_all(self, layer: keras.Layer, what: str, tensors: list[tf.Tensor]) -> None:
        for tensor in tensors:
            self.note(self.numbered(Point(layer, what, False, 0)), tensor)
