"""What a traced step has narrowed and multiplied, and how that becomes its observation."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from tf_mixed import floats
from tf_mixed.autocasting.delayed import norms, operand_scales
from tf_mixed.autocasting.delayed.operand_scales import GRADIENT, ObservedProduct, StepObservation
from tf_mixed.autocasting.delayed.results import Results
from tf_mixed.autocasting.products import slices
from tf_mixed.compat import tf_graphs
from tf_mixed.optimizers.gradients import values_of

_OTHER_GRADIENT_GAIN = 16.0  # assumed, from a gradient's entries to its weight gradient's largest


class OperandRecord(NamedTuple):
    wide: tf.Tensor
    narrow: norms.Sliced
    inverse_scale: tf.Tensor
    target: float
    slot: tuple[int, int]  # its role, and the number of the first product that used it


class ProductRecord(NamedTuple):
    number: int
    pair: Sequence[OperandRecord]  # in the backward pass, the gradient comes first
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


def observe(
    records: Sequence[ProductRecord],
    inverse_scales: tf.Tensor,
    gradients: Sequence[tuple[Any, Any]],
    forward_products: int,
) -> StepObservation:
    """Judges a step.

    Args:
        records: Of the products whose results are used.
        inverse_scales: Those of all slots, by their places.
        gradients: Each with its variable.
        forward_products: How many the step has traced.
    """
    operands = list({o.slot: o for record in records for o in record.pair}.values())
    position = {operand.slot: i for i, operand in enumerate(operands)}
    stored = [record for record in records if record.result_axes is not None]
    stored_results = [norms.Sliced(record.product, record.result_axes or ()) for record in stored]
    fields = norms.of_slices([*(operand.narrow for operand in operands), *stored_results])
    own = [field[: len(operands)] for field in fields]
    own.append(tf.gather(inverse_scales, list(map(operand_scales.place_of, position))))
    own.append(tf.constant([operand.target for operand in operands]))
    measured = operand_scales.Operands(*own)
    peaks = {id(record): _partial_peaks(record) for record in records}
    seconds = {id(record): len(operands) + i for i, record in enumerate(stored)}
    if stored:
        measured, found = operand_scales.with_stored_weights(
            measured,
            [position[record.pair[0].slot] for record in stored],
            [field[len(operands) :] for field in fields],
            tf.stack([record.terms for record in stored]),
        )
        peaks |= dict(zip(map(id, stored), tf.unstack(found), strict=True))
    products = [
        ObservedProduct(
            number=record.number,
            first=position[record.pair[0].slot],
            second=seconds.get(id(record)) or position[record.pair[1].slot],
            terms=record.terms,
            is_backward=record.is_backward,
            has_peak=not record.is_bounded or id(record) in seconds,
            is_weight_gradient=record.column_axes is not None,
            has_taps=record.pair[0].narrow.feature_axis is not None
            and bool(record.pair[0].narrow.taps),
            needs_every_slice=record.forward_products < forward_products,
        )
        for record in records
    ]
    # A bias may rightly have next to no gradient, as that of attention's keys does.
    gradients = [
        (gradient, variable) for gradient, variable in gradients if variable.name != "bias"
    ]
    other = _smallest_other_gradient(operands, gradients)
    results = Results(list(peaks.values()), gradients)
    return operand_scales.observe(measured, list(position), products, other, results)


def _partial_peaks(record: ProductRecord) -> tf.Tensor:
    """True magnitudes. The finite check finds the same of a weight gradient, and XLA shares it."""
    if record.column_axes is not None:
        others = [a for a in range(record.result.shape.rank) if a not in record.column_axes]
        return tf.maximum(floats.peak(record.result, others), 0.0)
    if record.is_bounded:
        return tf.zeros([1])
    peaks = tf.maximum(floats.partial_peaks(record.product), 0.0)
    return peaks * record.pair[0].inverse_scale * record.pair[1].inverse_scale


def _smallest_other_gradient(
    operands: Sequence[OperandRecord], gradients: Sequence[tuple[Any, Any]]
) -> tf.Tensor | float:
    """Of a matrix that no tracked product reads. XLA shares its peak with the finite check."""
    read = {handle.ref() for o in operands for handle in slices.variables_in(o.wide) or ()}
    captures = tf_graphs.current_graph().captures
    handles = {id(outer) for outer, inner in captures if inner.ref() in read}
    others = [
        values_of(gradient)
        for gradient, variable in gradients
        if len(variable.shape) > 1 and id(floats.backend_value(variable).handle) not in handles
    ]
    if not others:
        return math.inf
    return tf.reduce_min(tf.maximum(floats.peaks(others), 0.0)) / _OTHER_GRADIENT_GAIN
