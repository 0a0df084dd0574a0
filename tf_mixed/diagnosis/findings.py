"""Names the op at which float16 parts from float32, and the way in which it does."""

from __future__ import annotations

import math
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import keras
import numpy as np

from tf_mixed import floats
from tf_mixed.compare import layer_names
from tf_mixed.compat import keras_layers
from tf_mixed.diagnosis import layer_policies
from tf_mixed.diagnosis.layer_pass import Point
from tf_mixed.diagnosis.recording import Recording, TensorSample
from tf_mixed.diagnosis.trials import JUMP, TOLERATED, LayersToKeep, Trials

# They turn a zero into an infinity or a NaN.
_SINGULAR_AT_ZERO = frozenset(
    "Div Inv Log Pow RealDiv Reciprocal Rsqrt RsqrtGrad SqrtGrad Xdivy".split()
)
_MOST_FINDINGS = 5


@dataclass(frozen=True)
class Finding:
    """A place where float16 parts from float32.

    Attributes:
        layer: The path of the layer, or the model's name for an op outside its layers.
        op: The type of the TensorFlow op. `"Cast"` is the narrowing of its input or weights.
        kind: `"overflow"`, `"underflow"`, `"rounding"` or `"type error"`.
        backward: Whether it happens in the backward pass.
    """

    layer: str
    op: str
    kind: str
    backward: bool

    def __str__(self) -> str:
        direction = "backward" if self.backward else "forward"
        return f"{self.kind.capitalize()} at {self.op} in '{self.layer}', in the {direction} pass."


def of(choices: Sequence[LayersToKeep], kept: Collection[keras.Layer]) -> list[Finding]:
    """The fault that each choice removes, from a run that keeps all of `kept` but its layers."""
    found = []
    for layers, trials in choices[:_MOST_FINDINGS]:
        run = trials.run([layer for layer in kept if layer not in layers], with_ops=True)
        if written := [layer for layer in run.rounds_weights if layer in _inside(layers)]:
            found.append(_finding(trials, written[0], "AssignVariableOp", "rounding", False))
        elif (point := trials.fault(run)) is not None:
            found.append(_explained(trials, run, point, layers))
    return found


def of_underflow(trials: Trials, kept: Collection[keras.Layer]) -> list[Finding]:
    """Where the gradient falls out of float16's range under the best single scale."""
    run = trials.run(kept, with_ops=True)
    if (point := trials.first_underflow(run)) is None:
        return []
    diverging = _diverging(_compared(trials, run, [op for op in run.ops if op.backward]), jump=1)
    lost = (comparison.op.what for comparison in diverging if comparison.kind == "underflow")
    return [_finding(trials, point.layer, next(lost, "Cast"), "underflow", True)]


def _finding(trials: Trials, layer: keras.Layer, op: str, kind: str, backward: bool) -> Finding:
    return Finding(layer_names.layer_paths(trials.model).get(layer, layer.name), op, kind, backward)


def _inside(layers: Sequence[keras.Layer]) -> set[keras.Layer]:
    return {part for layer in layers for part in keras_layers.all_layers(layer)}


def _explained(
    trials: Trials, run: Recording, point: Point, layers: Sequence[keras.Layer]
) -> Finding:
    if point.what == "error":
        op = re.search(r"\[Op:(\w+)\]|'(\w+)' Op", str(run.error))
        # An error outside all layers comes from what a layer handed on, such as a loss.
        layer = layers[0] if layers and point.layer is trials.model else point.layer
        name = op[op.lastindex or 0] if op else "an op"
        return _finding(trials, layer, name, "type error", point.backward)

    computing = [x for x in layers if not layer_policies.only_holds_layers(x, trials.model)]
    causes = _inside(computing) or {point.layer}
    ops = list(run.ops)
    if not point.backward:  # take the ops of those layers, and the ops just before the point
        end, is_between = (
            run.ops_before[point],
            point.what == "input" or point.layer is trials.model,
        )
        start = max(list(run.ops_before.values())[: list(run.ops_before).index(point)], default=0)
        ops = [
            op
            for i, op in enumerate(ops[:end])
            if op.layer in causes or (is_between and i >= start)
        ]
    compared = _compared(trials, run, [op for op in ops if op.backward == point.backward])
    diverging = _diverging(compared, JUMP)
    reference, seen = trials.reference.points[point], run.points[point]
    # The first op that accounts for much of the error, if one does.
    much = min(seen.error(reference), 1.0) / 2
    if first := min(diverging, key=lambda comparison: comparison.error < much, default=None):
        # The backward pass's ops are not told apart by layer.
        layer = point.layer if point.backward else first.op.layer
        return _finding(trials, layer, first.op.what, first.kind, point.backward)
    # No op in those layers diverges, so they cast an input or a constant that does not fit.
    layer = next((p.layer for p in run.points if p.layer in causes), point.layer)
    is_hidden = any(x.error == math.inf for x in compared if x.op.layer in causes)
    kind = "overflow" if is_hidden else _OpComparison(point, (seen, []), (reference, [])).kind
    return _finding(trials, layer, "Cast", kind, point.backward)


class _OpComparison(NamedTuple):
    op: Point
    seen: tuple[TensorSample, list[TensorSample]]  # the result, and the operands
    reference: tuple[TensorSample, list[TensorSample]]

    @property
    def error(self) -> float:
        return self.seen[0].error(self.reference[0])

    @property
    def operands(self) -> list[tuple[TensorSample, TensorSample]]:
        pairs = zip(self.seen[1], self.reference[1], strict=False)
        return [(a, b) for a, b in pairs if a.entries.shape == b.entries.shape]

    @property
    def kind(self) -> str:
        if self.error < math.inf:
            is_tiny = self.reference[0].typical < floats.FLOAT16_SMALLEST_NORMAL
            return "underflow" if is_tiny else "rounding"
        was_flushed = any(np.any((a.entries == 0) & (b.entries != 0)) for a, b in self.operands)
        return "underflow" if self.op.what in _SINGULAR_AT_ZERO and was_flushed else "overflow"


def _compared(trials: Trials, run: Recording, ops: list[Point]) -> list[_OpComparison]:
    reference = trials.in_float32([run.scale] * any(op.backward for op in ops), with_ops=True).ops
    return [_OpComparison(op, run.ops[op], reference[op]) for op in ops if op in reference]


def _diverging(compared: list[_OpComparison], jump: float) -> list[_OpComparison]:
    """The ops whose results are off, and `jump` times further than their operands."""
    found = []
    for comparison in compared:
        # A scalar may be a constant, such as a mask's -1e9, which no earlier op has made.
        handed = max((a.error(b) for a, b in comparison.operands if a.entries.size > 1), default=0)
        if comparison.error > max(TOLERATED, jump * handed):
            found.append(comparison)
    return found
