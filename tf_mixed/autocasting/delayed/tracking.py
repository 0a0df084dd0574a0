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

from tf_mixed import floats
from tf_mixed.autocasting.delayed import norms, operand_scales, reuse
from tf_mixed.autocasting.delayed.operand_scales import (
    ALL_OF_IT,
    FIRST,
    GRADIENT,
    ITS_GRADIENT,
    ObservedProduct,
    StepObservation,
)
from tf_mixed.autocasting.delayed.results import Results
from tf_mixed.autocasting.fusion import clusters, recompute
from tf_mixed.autocasting.fusion.recompute import Reader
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
_OTHER_GRADIENT_GAIN = 16.0  # assumed, from a gradient's entries to its weight gradient's largest


class _Operand(NamedTuple):
    wide: tf.Tensor
    narrow: tf.Tensor
    inverse_scale: tf.Tensor
    slice_axes: Sequence[int]
    feature_axis: int | None
    taps: int | None
    target: float
    slot: tuple[int, int]  # its role, and the number of the first product that used it


class _Entry(NamedTuple):
    number: int
    pair: Sequence[_Operand]  # in the backward pass, the gradient comes first
    terms: tf.Tensor
    product: tf.Tensor  # in float16
    result: tf.Tensor
    is_bounded: bool  # by the norms of two slices
    forward_products: int  # how many had been traced before it
    # With a stored weight, `pair` lacks that. These axes then cut the product into slices.
    result_axes: Sequence[int] | None = None
    column_axes: Sequence[int] | None = None  # of a weight gradient: those from the gradient

    @property
    def is_backward(self) -> bool:
        return self.pair[0].slot[0] == GRADIENT


class _Forward(NamedTuple):
    entry: _Entry
    originals: Sequence[tf.Tensor]  # its operands, before like ones were merged
    result: norms.Sliced  # its gradient is sliced in the same way


class Measured(NamedTuple):
    """The numbers of the products that do not run at delayed scales."""

    forward: frozenset[int] = frozenset()
    anew: frozenset[int] = frozenset()  # their gradient narrows its own operands

    @classmethod
    def of(cls, remedies: np.ndarray) -> Measured:
        chosen = (remedies >= least for least in (ALL_OF_IT, ITS_GRADIENT))
        return cls(*(frozenset(np.flatnonzero(mask).tolist()) for mask in chosen))


AS_IN_ANY_LOOP = Measured(frozenset(range(MAX_PRODUCTS)))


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
        flat = tf.reshape(divisors, [-1])
        self._scales = floats.inverse_power_of_two(flat), floats.floor_to_power_of_two(flat)
        self._count = 0
        self._operands: dict[Hashable, _Operand] = {}
        self._by_origin: dict[Hashable, _Operand] = {}
        self._forward: dict[int, _Forward] = {}
        self._stored: dict[tuple[int, int], tf.Tensor] = {}
        self._doubts: dict[int, tf.Tensor] = {}
        self._entries: list[_Entry] = []
        self._unjudged: list[_Entry] = []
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
        if not self._declines(number):
            self._doubts[number] = doubt
        return number in self._doubts

    def forward(self, number: int, call: Call, axes: Axes) -> tuple[tf.Tensor, tf.Tensor] | None:
        # A depthwise filter has a slice for each channel, and those often lie far apart.
        if self._declines(number) or "Depthwise" in call.op_type:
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
        entry, rank = self._multiply(number, call, axes, pair, pair), len(axes.result)
        slice_axes = axes.in_result([operand.slice_axes for operand in pair])
        slice_axes = slice_axes[:-1] if len(slice_axes) == rank > 1 else slice_axes
        has_vectors = len(slice_axes) < rank - 1 and any(o.feature_axis is not None for o in pair)
        feature_axis = labelling.last_or_channel_axis(call, rank) if has_vectors else None
        self._forward[number] = _Forward(
            entry, call.operands, norms.Sliced(entry.result, slice_axes, feature_axis, taps)
        )
        return entry.product, entry.result

    def backward(
        self, number: int, call: Call, axes: Axes, upstream: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor] | None:
        if self.updates or number not in self._forward or self.narrows_anew(number):
            return None
        entry, originals, result = self._forward[number]
        index = int(call.operands[1] is upstream)
        saved = [
            o
            for o, wide in zip(entry.pair, originals, strict=True)
            if wide is call.operands[1 - index]
        ]
        if not saved or call.operands[index] is not upstream or self._has_other(number, upstream):
            return None
        target = _BOTH_TARGETS / max(operand.target for operand in entry.pair)
        pair = [
            self._narrowed(result._replace(tensor=upstream), target, (GRADIENT, number)),
            saved[0],
        ]
        is_of_weight = any(slices.is_weight(o.wide) for o in entry.pair if o is not saved[0])
        kept = [axes.kept(i) if i == index else [] for i in (0, 1)]
        column_axes = axes.in_result(kept) if is_of_weight else None
        ordered = pair[:: -1 if index else 1]
        entry = self._multiply(number, call, axes, ordered, pair, column_axes)
        return entry.product, entry.result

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
        is_declined = is_gradient and (self.narrows_anew(number) or self._has_other(number, data))
        if is_declined or self._declines(number):
            return None
        slot = (GRADIENT if is_gradient else FIRST, number)
        operand = self._narrowed(
            norms.Sliced(data, axes.kept(0)), _BOTH_TARGETS / _WEIGHT_TARGET, slot
        )
        product = run(call, [operand.narrow, weight])
        inverse_scale = operand.inverse_scale if factor is None else operand.inverse_scale * factor
        result = recompute.unscaled(product, inverse_scale)
        terms, result_axes = norms.count(weight, axes.summed(1)), axes.in_result([axes.kept(0)])
        self._entries.append(
            _Entry(number, [operand], terms, product, result, True, self._count, result_axes)
        )
        return result

    def _declines(self, number: int) -> bool:
        is_measured = number >= MAX_PRODUCTS or number in self.measured.forward
        return bool(self.updates) or is_measured or not clusters.will_be_fused()

    def _has_other(self, number: int, upstream: tf.Tensor) -> bool:
        """Whether the product has had another gradient. It has a scale for only one."""
        earlier = self._operands.get((GRADIENT, number))
        return earlier is not None and earlier.wide is not upstream

    def _narrowed(self, sliced: norms.Sliced, target: float, slot: tuple[int, int]) -> _Operand:
        """An input of several products, such as attention's, is narrowed once."""
        (wide, slice_axes, *vectors), is_gradient = sliced, slot[0] == GRADIENT
        key = slot if is_gradient else (_identity_of(wide), tuple(slice_axes), *vectors, target)
        if key not in self._operands:
            scale, inverse_scale = (norms.entry(v, _place_of(slot)) for v in self._scales)
            reader = Reader.GRADIENT_PRODUCT if is_gradient else Reader.FORWARD_PRODUCT
            narrow = norms.narrowed(recompute.copy_for(reader, wide), scale, inverse_scale)
            self._operands[key] = _Operand(wide, narrow, inverse_scale, *sliced[1:], target, slot)
            self._by_origin.setdefault(reuse.origin(wide).ref(), self._operands[key])
        return self._operands[key]

    def _multiply(
        self,
        number: int,
        call: Call,
        axes: Axes,
        ordered: list[_Operand],
        pair: list[_Operand],
        column_axes: Sequence[int] | None = None,
    ) -> _Entry:
        product = calls.run(call, [self._as_read(operand) for operand in ordered])
        inverse_scale = pair[0].inverse_scale * pair[1].inverse_scale
        result = recompute.unscaled(product, inverse_scale)
        is_bounded = all(set(o.slice_axes) <= set(axes.kept(i)) for i, o in enumerate(ordered))
        terms = norms.count(ordered[1].narrow, axes.summed(1))
        entry = _Entry(number, pair, terms, product, result, is_bounded, self._count)
        self._entries.append(entry := entry._replace(column_axes=column_axes))
        return entry

    def _as_read(self, operand: _Operand) -> tf.Tensor:
        """XLA might move the last op of a gradient's narrowing into one of its two products."""
        if operand.slot[0] != GRADIENT or operand.narrow.shape.rank != 2:
            return operand.narrow
        if operand.slot not in self._stored:
            self._stored[operand.slot] = tf_xla.optimization_barrier(operand.narrow)
        return self._stored[operand.slot]

    def copy_of(self, tensor: tf.Tensor, is_unscaled: bool = True) -> tf.Tensor | None:
        """The float16 copy of an operand, widened. None for any other tensor."""
        if (operand := self._by_origin.get(reuse.origin(tensor).ref())) is None:
            return None
        with tf_tapes.not_recorded(), tf.name_scope(self_scaled.SELF_SCALED):
            inverse_scale = operand.inverse_scale if is_unscaled else 1.0
            wide = tf.multiply(
                tf.cast(operand.narrow, tf.float32), inverse_scale, recompute.UNSCALED
            )
            return tf.ensure_shape(tf.reshape(wide, tf.shape(tensor)), tensor.shape)

    def close(
        self, gradients: Sequence[Any], variables: Sequence[Any]
    ) -> tuple[Sequence[Any], StepObservation]:
        """Judges the products that these gradients need. Any later product is measured.

        It also returns the gradients to apply, in which a bias has a cheaper one.
        """
        self.updates += 1
        if self.updates > 1 or not self._entries:
            return gradients, StepObservation.blank().with_doubts(self._doubts)
        # A tape also differentiates frozen layers. Their norms would keep those products alive.
        needed = walk.ancestors(
            (values_of(g).op for g in gradients), set(self.graph.get_operations())
        )
        entries = [e for e in self._entries if not e.is_backward or e.result.op in needed]
        self._unjudged = [e for e in self._entries if e.is_backward and e.result.op not in needed]
        operands = list({o.slot: o for entry in entries for o in entry.pair}.values())
        position = {operand.slot: i for i, operand in enumerate(operands)}
        self._by_origin = {k: o for k, o in self._by_origin.items() if o.slot in position}
        stored = [entry for entry in entries if entry.result_axes is not None]
        fields = norms.of_slices(
            [norms.Sliced(o.narrow, o.slice_axes, o.feature_axis, o.taps) for o in operands]
            + [norms.Sliced(entry.product, entry.result_axes or ()) for entry in stored]
        )
        own = [field[: len(operands)] for field in fields]
        own.append(tf.gather(self._scales[1], [_place_of(o.slot) for o in operands]))
        own.append(tf.constant([operand.target for operand in operands]))
        measured = operand_scales.Operands(*own)
        peaks = {id(entry): _partial_peaks(entry) for entry in entries}
        seconds = {id(entry): len(operands) + i for i, entry in enumerate(stored)}
        if stored:
            measured, found = operand_scales.with_stored_weights(
                measured,
                [position[entry.pair[0].slot] for entry in stored],
                [field[len(operands) :] for field in fields],
                tf.stack([entry.terms for entry in stored]),
            )
            peaks |= dict(zip(map(id, stored), tf.unstack(found), strict=True))
        products = [
            ObservedProduct(
                number=entry.number,
                first=position[entry.pair[0].slot],
                second=seconds.get(id(entry)) or position[entry.pair[1].slot],
                terms=entry.terms,
                is_backward=entry.is_backward,
                has_peak=not entry.is_bounded or id(entry) in seconds,
                is_weight_gradient=entry.column_axes is not None,
                needs_every_slice=entry.forward_products < self._count,
            )
            for entry in entries
        ]
        # A bias may rightly have next to no gradient, as that of attention's keys does.
        pairs = [(g, v) for g, v in zip(gradients, variables, strict=True) if v.name != "bias"]
        other, results = self._smallest_other_gradient(pairs), Results([*peaks.values()], pairs)
        observation = operand_scales.observe(measured, list(position), products, other, results)
        return [
            with_values(g, reuse.bias_gradient(values_of(g), self.copy_of)) for g in gradients
        ], observation.with_doubts(self._doubts)

    def _smallest_other_gradient(self, pairs: Sequence[tuple[Any, Any]]) -> tf.Tensor | float:
        """Of a matrix that no tracked product reads."""
        read = {h.ref() for o in self._operands.values() for h in slices.variables_in(o.wide) or ()}
        handles = {id(outer) for outer, inner in self.graph.captures if inner.ref() in read}
        others = [
            values_of(gradient)
            for gradient, variable in pairs
            if len(variable.shape) > 1 and id(floats.backend_value(variable).handle) not in handles
        ]
        if not others:
            return math.inf
        return tf.reduce_min(norms.peaks(others)) / _OTHER_GRADIENT_GAIN

    def has_judged_all(self) -> bool:
        """Whether one update knows of every tracked product in use. Ask once it is traced."""
        if not (self._entries or self._doubts):
            return True
        if self.updates != 1:
            return False
        ends = [*(t.op for t in self.graph.outputs), *tf_graphs.side_effects(self.graph)]
        used = walk.ancestors(ends, set(self.graph.get_operations()))
        return not any(entry.result.op in used for entry in self._unjudged)


def _partial_peaks(entry: _Entry) -> tf.Tensor:
    """True magnitudes. The finite check finds the same of a weight gradient, and XLA shares it."""
    if entry.column_axes is None and entry.is_bounded:
        return tf.zeros([1])
    if entry.column_axes is None:
        peak = tf.maximum(floats.partial_peaks(entry.product), 0.0)
        return peak * entry.pair[0].inverse_scale * entry.pair[1].inverse_scale
    others = [axis for axis in range(entry.result.shape.rank) if axis not in entry.column_axes]
    return tf.maximum(floats.peak(entry.result, others), 0.0)


def _place_of(slot: tuple[int, int]) -> int:
    return slot[0] * MAX_PRODUCTS + slot[1]


def _identity_of(tensor: tf.Tensor) -> Hashable:
    """The same for two tensors that are one batch, flattened twice."""
    shape = tensor.shape
    is_flattened = tensor.op.type == "Reshape" and shape.rank == 2 and shape[1]
    return (tensor.op.inputs[0].ref(), shape[1]) if is_flattened else tensor.ref()
