"""Runs the products of a step at delayed scales, and keeps what is needed to judge them.

The kernel that narrows an operand also yields the norms of its slices, so nothing is read twice.
`operand_scales.py` judges the step by those, and `retaking.py` takes it again if it was unsound.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, cast, final

import numpy as np
import tensorflow as tf

from tf_mixed import finite, floats
from tf_mixed.autocasting.delayed import norms, operand_scales, records, reuse
from tf_mixed.autocasting.delayed.operand_scales import (
    FIRST,
    GRADIENT,
    MEASURE,
    MEASURE_ANEW,
    StepObservation,
)
from tf_mixed.autocasting.delayed.records import OperandRecord, ProductRecord
from tf_mixed.autocasting.fusion import clusters, duplication
from tf_mixed.autocasting.fusion.duplication import Reader
from tf_mixed.autocasting.products import calls, delayed_scales, slices
from tf_mixed.compat import tf_graphs, tf_tapes, tf_xla
from tf_mixed.graph import axes as labelling
from tf_mixed.graph import self_scaled, walk
from tf_mixed.graph.axes import Axes
from tf_mixed.graph.call import Call
from tf_mixed.optimizers.gradients import values_of, with_values
from tf_mixed.optimizers.saving import MAX_PRODUCTS

# The largest slice of an operand gets a norm of one to two times its target. The targets of a
# product multiply to 2**10.5, so its operands can grow 10 to 40 times before it is unsound.
_BOTH_TARGETS, _WEIGHT_TARGET = 2.0**10.5, 2.0**6.5


class _Forward(NamedTuple):
    record: ProductRecord
    originals: Sequence[tf.Tensor]  # its operands, before like ones were merged
    result: norms.Sliced  # its gradient is sliced in the same way


class Measured(NamedTuple):
    """The numbers of the products that do not run at delayed scales."""

    numbers: frozenset[int] = frozenset()
    anew: frozenset[int] = frozenset()  # those of them whose gradient narrows its own operands
    can_refuse: bool = True  # False for a step that cannot be retaken
    is_float32: bool = False  # if so, no product is narrowed at all

    @classmethod
    def of(cls, cures: np.ndarray) -> Measured:
        numbers, anew = (np.flatnonzero(cures >= x).tolist() for x in (MEASURE, MEASURE_ANEW))
        return cls(frozenset(numbers), frozenset(anew))


AS_IN_ANY_LOOP = Measured(frozenset(range(MAX_PRODUCTS)), can_refuse=False)


def current() -> ScaleTracker | None:
    return cast("ScaleTracker | None", delayed_scales.current())


def _signs_of(tensor: tf.Tensor) -> tf.Tensor | None:
    tracker = current()
    return None if tracker is None else tracker.copy_of(tensor, is_unscaled=False)


@final
class ScaleTracker:
    """The `DelayedScales` of one traced step, on one replica.

    Args:
        divisors: A variable, whose first rows are the divisors of `operand_scales.py`.
        measured: The products that it declines.
    """

    def __init__(self, divisors: Any, measured: Measured) -> None:
        self.graph, self.measured = tf_graphs.current_graph(), measured
        self.can_refuse = measured.can_refuse
        flat = tf.reshape(divisors, [-1])
        self._scales = floats.inverse_power_of_two(flat), floats.floor_to_power_of_two(flat)
        self._count = 0
        self._operands: dict[Hashable, OperandRecord] = {}
        self._by_origin: dict[Hashable, OperandRecord] = {}
        self._forward: dict[int, _Forward] = {}
        self._stored: dict[tuple[int, int], tf.Tensor] = {}
        self._doubts: dict[int, tf.Tensor] = {}
        self._records: list[ProductRecord] = []
        self._unjudged: list[ProductRecord] = []
        self.updates = 0

    def applied(self) -> contextlib.AbstractContextManager[None]:
        reuse.mask_relus_by(_signs_of)
        return delayed_scales.offered(self)

    def next_number(self) -> int:
        self._count += 1
        return self._count - 1

    def narrows_anew(self, number: int) -> bool:
        return number in self.measured.anew

    def takes_doubt(self, number: int, doubt: tf.Tensor) -> bool:
        is_late = self.updates or number >= MAX_PRODUCTS
        if self.can_refuse and not (is_late or self.narrows_anew(number)):
            self._doubts[number] = doubt
        return number in self._doubts

    def forward(self, number: int, call: Call, axes: Axes) -> tuple[tf.Tensor, tf.Tensor] | None:
        # A depthwise filter has a slice for each channel, and those often lie far apart.
        if self._declines(number, call) or "Depthwise" in call.op_type:
            return None
        is_weight = list(map(slices.is_weight, call.operands))
        pair, kernel = [], call.operands[1].shape
        has_taps = "Conv" in call.op_type and "BackpropFilter" not in call.op_type
        taps = kernel[:-2].num_elements() if has_taps else None
        for role, how in enumerate(slices.choose(call, axes)):
            target = _WEIGHT_TARGET if is_weight[role] else _BOTH_TARGETS / _WEIGHT_TARGET
            target = math.sqrt(_BOTH_TARGETS) if is_weight[0] == is_weight[1] else target
            sliced = norms.Sliced(call.operands[role], how.scale_axes, how.feature_axis, taps)
            pair.append(self._narrowed(sliced, target, (role, number)))
        record, rank = self._multiply(number, call, axes, pair, pair), len(axes.result)
        slice_axes = axes.in_result([operand.narrow.slice_axes for operand in pair])
        slice_axes = slice_axes[:-1] if len(slice_axes) == rank > 1 else slice_axes
        has_vectors = len(slice_axes) < rank - 1 and any(
            o.narrow.feature_axis is not None for o in pair
        )
        feature_axis = labelling.last_or_channel_axis(call, rank) if has_vectors else None
        result = norms.Sliced(record.result, slice_axes, feature_axis, taps)
        self._forward[number] = _Forward(record, call.operands, result)
        return record.product, record.result

    def backward(
        self, number: int, call: Call, axes: Axes, upstream: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor] | None:
        if self.updates or number not in self._forward:
            return None
        record, originals, result = self._forward[number]
        index = int(call.operands[1] is upstream)
        saved = [
            o
            for o, wide in zip(record.pair, originals, strict=True)
            if wide is call.operands[1 - index]
        ]
        if not saved or call.operands[index] is not upstream or self._has_other(number, upstream):
            return None
        target = _BOTH_TARGETS / max(operand.target for operand in record.pair)
        gradient = self._narrowed(result._replace(tensor=upstream), target, (GRADIENT, number))
        pair = [gradient, saved[0]]
        is_of_weight = any(slices.is_weight(o.wide) for o in record.pair if o is not saved[0])
        kept = [axes.kept(i) if i == index else [] for i in (0, 1)]
        column_axes = axes.in_result(kept) if is_of_weight else None
        ordered = pair[:: -1 if index else 1]
        record = self._multiply(number, call, axes, ordered, pair, column_axes)
        return record.product, record.result

    def times_stored(
        self,
        number: int,
        call: Call,
        axes: Axes,
        run: Callable[[Call, Sequence[tf.Tensor]], tf.Tensor],
        factor: tf.Tensor | None,
        is_gradient: bool,
    ) -> tf.Tensor | None:
        """The weight has no scale, and only the product reads it. So the result is judged."""
        data, weight = call.operands
        if self._declines(number, call) or (is_gradient and self._has_other(number, data)):
            return None
        slot = (GRADIENT if is_gradient else FIRST, number)
        sliced = norms.Sliced(data, axes.kept(0))
        operand = self._narrowed(sliced, _BOTH_TARGETS / _WEIGHT_TARGET, slot)
        product = run(call, [operand.narrow.tensor, weight])
        inverse_scale = operand.inverse_scale if factor is None else operand.inverse_scale * factor
        result = duplication.unscaled(product, inverse_scale)
        terms, result_axes = norms.count(weight, axes.summed(1)), axes.in_result([axes.kept(0)])
        self._records.append(
            ProductRecord(number, [operand], terms, product, result, True, self._count, result_axes)
        )
        return result

    def _declines(self, number: int, call: Call) -> bool:
        is_measured = number >= MAX_PRODUCTS or number in self.measured.numbers
        # A CPU compiles no small product, but must still show what a card does with a large one.
        pays = clusters.will_be_fused() or (finite.on_cpu() and clusters.suits_xla(call))
        return bool(self.updates) or is_measured or not pays

    def _has_other(self, number: int, upstream: tf.Tensor) -> bool:
        """Whether the product has had another gradient. It has a scale for only one."""
        earlier = self._operands.get((GRADIENT, number))
        return earlier is not None and earlier.wide is not upstream

    def _narrowed(
        self, sliced: norms.Sliced, target: float, slot: tuple[int, int]
    ) -> OperandRecord:
        """An input of several products, such as attention's, is narrowed once."""
        wide, is_gradient = sliced.tensor, slot[0] == GRADIENT
        key = slot if is_gradient else (_identity_of(wide), repr(sliced[1:]), target)
        if key not in self._operands:
            # On a card, a hidden index would add kernels to every step.
            place, hides = operand_scales.place_of(slot), finite.on_cpu()
            scale, inverse_scale = (tf_xla.entry(v, place, hides) for v in self._scales)
            reader = Reader.GRADIENT_PRODUCT if is_gradient else Reader.FORWARD_PRODUCT
            narrow = norms.narrowed(duplication.copy_for(reader, wide), scale, inverse_scale)
            narrow = sliced._replace(tensor=narrow)
            self._operands[key] = OperandRecord(wide, narrow, inverse_scale, target, slot)
            self._by_origin.setdefault(reuse.origin(wide).ref(), self._operands[key])
        return self._operands[key]

    def _multiply(
        self,
        number: int,
        call: Call,
        axes: Axes,
        ordered: list[OperandRecord],
        pair: list[OperandRecord],
        column_axes: Sequence[int] | None = None,
    ) -> ProductRecord:
        product = calls.run(call, [self._as_read(operand) for operand in ordered])
        inverse_scale = pair[0].inverse_scale * pair[1].inverse_scale
        result = duplication.unscaled(product, inverse_scale)
        is_bounded = all(
            set(o.narrow.slice_axes) <= set(axes.kept(i)) for i, o in enumerate(ordered)
        )
        terms = norms.count(ordered[1].narrow.tensor, axes.summed(1))
        record = ProductRecord(number, pair, terms, product, result, is_bounded, self._count)
        self._records.append(record._replace(column_axes=column_axes))
        return self._records[-1]

    def _as_read(self, operand: OperandRecord) -> tf.Tensor:
        """XLA might move the last op of a gradient's narrowing into one of its two products."""
        if operand.slot[0] != GRADIENT or operand.narrow.tensor.shape.rank != 2:
            return operand.narrow.tensor
        if operand.slot not in self._stored:
            self._stored[operand.slot] = tf_xla.optimization_barrier(operand.narrow.tensor)
        return self._stored[operand.slot]

    def copy_of(self, tensor: tf.Tensor, is_unscaled: bool = True) -> tf.Tensor | None:
        """The float16 copy of an operand, widened. None for any other tensor."""
        if (operand := self._by_origin.get(reuse.origin(tensor).ref())) is None:
            return None
        with tf_tapes.not_recorded(), tf.name_scope(self_scaled.SELF_SCALED):
            inverse_scale = operand.inverse_scale if is_unscaled else 1.0
            wide = tf.multiply(
                tf.cast(operand.narrow.tensor, tf.float32), inverse_scale, duplication.UNSCALED
            )
            return tf.ensure_shape(tf.reshape(wide, tf.shape(tensor)), tensor.shape)

    def close(
        self, gradients: Sequence[Any], variables: Sequence[Any]
    ) -> tuple[Sequence[Any], StepObservation | None]:
        """Judges the products that these gradients need. Any later product is measured.

        It also returns the gradients to apply, in which a bias has a cheaper one.
        """
        self.updates += 1
        if self.updates > 1 or not self._records:
            doubts = self._doubts
            return gradients, StepObservation.blank().with_doubts(doubts) if doubts else None
        # A tape also differentiates frozen layers. Their norms would keep those products alive.
        values = list(map(values_of, gradients))
        needed = walk.ancestors((g.op for g in values), set(self.graph.get_operations()))
        used = [r for r in self._records if not r.is_backward or r.result.op in needed]
        self._unjudged = [r for r in self._records if r.is_backward and r.result.op not in needed]
        slots = {operand.slot for record in used for operand in record.pair}
        self._by_origin = {k: o for k, o in self._by_origin.items() if o.slot in slots}
        pairs = list(zip(gradients, variables, strict=True))
        tf_graphs.stop_mapping_inputs(self.graph)  # the verdict needs no recomputed operands
        observation = records.observe(used, self._scales[1], pairs, self._count)
        cheaper = (reuse.bias_gradient(gradient, self.copy_of) for gradient in values)
        return list(map(with_values, gradients, cheaper)), observation.with_doubts(self._doubts)

    def has_judged_all(self) -> bool:
        """Whether one update knows of every tracked product in use. Ask once it is traced."""
        if not (self._records or self._doubts):
            return True
        if self.updates != 1:
            return False
        ends = [*(t.op for t in self.graph.outputs), *tf_graphs.side_effects(self.graph)]
        used = walk.ancestors(ends, set(self.graph.get_operations()))
        return not any(record.result.op in used for record in self._unjudged)


def _identity_of(tensor: tf.Tensor) -> Hashable:
    """The same for two tensors that are one batch, flattened twice."""
    shape = tensor.shape
    is_flattened = tensor.op.type == "Reshape" and shape.rank == 2 and shape[1]
    return (tensor.op.inputs[0].ref(), shape[1]) if is_flattened else tensor.ref()
