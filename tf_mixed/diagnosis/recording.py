"""Runs a model eagerly, and keeps a sample of what passes each layer, forward and backward."""

from __future__ import annotations

import collections
import contextlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from tf_mixed.compare import eager, objectives, probe, sampling
from tf_mixed.compare.batches import Batch
from tf_mixed.compat import keras_layers, tf_tapes
from tf_mixed.diagnosis.layer_pass import LayerPass, Point, numbered
from tf_mixed.errors import UserError
from tf_mixed.optimizers.gradients import values_of

_ENTRIES = 4096
_TYPE_ERRORS = (TypeError, ValueError, tf.errors.OpError)


class TensorSample(NamedTuple):
    """Some entries of a tensor, the same ones for every tensor of its size, and two totals."""

    entries: np.ndarray
    largest: float  # of the finite magnitudes
    not_finite: int

    @classmethod
    def of(cls, tensor: Any, scale: float = 1.0) -> TensorSample:
        array = np.asarray(values_of(tensor)).ravel()
        array = array if array.itemsize >= 4 else array.astype("float32")
        finite = np.isfinite(array)
        largest = float(np.abs(array).max(initial=0, where=finite))
        entries = array[sampling.places(array.size, _ENTRIES)].astype("float64") / scale
        return cls(entries, largest / scale, array.size - int(np.count_nonzero(finite)))

    @property
    def typical(self) -> float:
        """The root mean square of the entries that are finite and not zero."""
        counted = self.entries[np.isfinite(self.entries) & (self.entries != 0)]
        return sampling.rms(counted)

    def error(self, exact: TensorSample) -> float:
        """Relative to `exact`, and inf if more entries are not finite here."""
        if self.not_finite > exact.not_finite:
            return math.inf
        if self.entries.shape != exact.entries.shape:
            return 1.0
        both = np.isfinite(self.entries) & np.isfinite(exact.entries)
        return sampling.relative_error(self.entries[both], exact.entries[both])


@dataclass
class Recording:
    points: dict[Point, TensorSample] = field(default_factory=dict)  # in the order of execution
    # Each op's result, and its operands.
    ops: dict[Point, tuple[TensorSample, list[TensorSample]]] = field(default_factory=dict)
    scale: float = 1.0  # of the backward pass. The samples are without it.
    error: Exception | None = None
    failed_at: Point | None = None
    ops_before: dict[Point, int] = field(default_factory=dict)  # of each forward point
    # Narrow layers that assign to trainable weights, which they have read rounded.
    rounds_weights: list[keras.Layer] = field(default_factory=list)


def record(
    model: keras.Model,
    objective: objectives.Objective,
    batch: Batch,
    scales: Sequence[float] = (),
    with_ops: bool = False,
) -> Recording:
    """The backward pass runs at the first of `scales` that gives finite gradients, or the last."""
    for scale in [*scales] or [0.0]:
        result = _Recorder(model, scale or None).record(objective, batch, with_ops)
        of_weights = (g for point, g in result.points.items() if point.what == "weights")
        if not any(gradient.not_finite for gradient in of_weights):
            break
    return result


class _Recorder(LayerPass):
    """Samples each tensor as soon as it exists."""

    def __init__(self, model: keras.Model, scale: float | None) -> None:
        super().__init__(model, scale)
        self.result = Recording(scale=scale or 1.0)
        self.state: Any = None
        self.written_before: list[set[int]] = []  # the variables, for each layer on the stack
        self._op_counts = collections.Counter[Point]()

    def record(self, objective: objectives.Objective, batch: Batch, with_ops: bool) -> Recording:
        result = self.result
        try:
            with tf_tapes.after_each_op(self.note_op) if with_ops else contextlib.nullcontext():
                self.run(objective, batch)
        except UserError:
            raise
        except _TYPE_ERRORS as error:
            result.error = error
            result.failed_at = Point(self.stack[-1], "error", self.is_backward, len(result.points))
        else:
            result.points |= self._gradients()
        return result

    @contextlib.contextmanager
    def watching(self) -> Iterator[keras.StatelessScope]:
        with eager.without_effects(), super().watching() as self.state:
            yield self.state

    def _gradients(self) -> dict[Point, TensorSample]:
        """In the order of the backward pass. A layer's weights follow its first input."""
        of_weight = dict(zip(map(id, self.model.trainable_weights), self.at_weights, strict=True))

        def of_weights(layer: keras.Layer) -> dict[Point, Any]:
            own = (of_weight.get(id(weight)) for weight in keras_layers.own_weights(layer))
            return {Point(layer, "weights", True, index): g for index, g in enumerate(own)}

        found = {}
        for point in reversed(self.tensors):
            found[point._replace(backward=True)] = self.at_points.get(point)
            if point.what == "input" and not point.repeat:
                found |= of_weights(point.layer)
        for layer in keras_layers.all_layers(self.model):  # some have no float inputs
            found |= of_weights(layer)
        return {p: TensorSample.of(g, self.scale) for p, g in found.items() if g is not None}

    def enter(self, layer: keras.Layer, inputs: list[tf.Tensor]) -> None:
        super().enter(layer, inputs)
        self.written_before.append(set(self.state.state_mapping))

    def leave(self, layer: keras.Layer, outputs: list[tf.Tensor]) -> None:
        super().leave(layer, outputs)
        written = set(self.state.state_mapping) - self.written_before.pop()
        writes_weights = written & set(map(id, layer.trainable_weights))
        is_by_inner_layer = set(self.result.rounds_weights) & set(keras_layers.all_layers(layer))
        if layer.compute_dtype == "float16" and writes_weights and not is_by_inner_layer:
            self.result.rounds_weights.append(layer)

    def note(self, point: Point, tensor: tf.Tensor) -> None:
        super().note(point, tensor)
        if not self.is_repeat:
            self.result.points[point] = TensorSample.of(tensor)
            self.result.ops_before[point] = len(self.result.ops)

    def note_op(self, op_type: str, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
        if op_type in ("Cast", "Identity", "ReadVariableOp") or not probe.float_tensors(outputs):
            return
        if self.is_repeat and not self.is_backward:
            return
        result = probe.float_tensors(outputs)[0]
        point = Point(self.stack[-1], op_type, self.is_backward, 0, tuple(result.shape))
        operands = [TensorSample.of(tensor) for tensor in probe.float_tensors(list(inputs))]
        self.result.ops[numbered(point, self._op_counts)] = TensorSample.of(result), operands
