"""The rule of delayed scaling: whether a step's scales were good enough, and the next ones.

Each operand is narrowed at one power of two, chosen from earlier steps. The norms of its slices,
which `products/slices.py` defines, tell afterwards whether a product was *sound*:

    no overflow       the largest slices of its operands have norms whose product fits float16
    forward digits    every slice and vector keeps its digits, as does the result of the least two
    backward digits   so does every row of the gradient, or else nothing rests on the lost ones
                      alone. Nor is a column of its weight gradient lost.

Easy examples have tiny gradients, which count for nothing in a sum with the others. But a row of
an embedding or an expert may get nothing else, and a mask may drop the others on the way. Either
shows in the weights' gradients, which `results.py` judges.

An operand's *divisor* is what would bring its largest slice to its target. It rises at once, and
falls by `DECAY` per step. For a retake, it is what the unsound step saw.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from tf_mixed.autocasting.delayed.norms import SMALLEST_VECTOR
from tf_mixed.autocasting.delayed.results import Results
from tf_mixed.optimizers.saving import MAX_PRODUCTS

FIRST, SECOND, GRADIENT = ROLES = range(3)
DECAY = 2 ** (-1 / 16)
LARGEST_DIVISOR = 2.0**60  # the product of two must fit float32
_MAX_NORM = 2**15.75  # float16 ends just below 2**16, and the operands are rounded
_PEAK_OVER_NORM = 2.0**7  # how far a weight gradient's largest entry may lie above a target
_MOST_BELOW_TARGET = 2.0**-6
_SMALLEST_NORM = 2.0**-8  # leaves room for large and small entries within a slice
# Root mean squares. Float16 has steps of 2**-24 there, so these are off by about 0.06% and 0.5%.
_SMALLEST_FORWARD, _SMALLEST_BACKWARD = 2.0**-15, 2.0**-18
_SMALLEST_LATER = 2.0**-20  # 2%, and only for what indeed rests on such entries alone
_FEW_TERMS = 2.0**4  # their root. More entries at float16's smallest add up to a larger error.
_RECENT = 16  # products, which is a transformer's block
# What cures an unsound product that keeps failing. The last two are part of the saved format.
MEASURE_ALL = 0.5  # rows that lie far apart do so in every product, sooner or later
MEASURE = 1.0
MEASURE_ANEW = 2.0  # also, its gradient narrows its own operands, and in doubt runs in float32


class Operands(NamedTuple):
    """Each field has one entry per operand. Norms are those of the float16 copies."""

    largest: tf.Tensor  # norm of a slice
    smallest: tf.Tensor  # norm of a slice that is not zero, or inf
    total: tf.Tensor  # norm of all slices together
    finest: tf.Tensor  # root mean square of the smallest vector that is not zero, or inf
    slice_size: tf.Tensor
    size: tf.Tensor
    inverse_scale: tf.Tensor
    target: tf.Tensor


class ObservedProduct(NamedTuple):
    """One product of the forward or the backward pass."""

    number: int  # of the forward product
    first: int  # the position of an operand in `Operands`. In the backward pass, the gradient's.
    second: int
    terms: tf.Tensor | float
    is_backward: bool = False
    # Where it sums over slices, as a weight gradient does, their norms bound it too loosely. So
    # its result's peak is measured.
    has_peak: bool = False
    is_weight_gradient: bool = False
    has_taps: bool = False
    needs_every_slice: bool = True  # False for a gradient that only the update will read


class StepObservation(NamedTuple):
    """Replicas combine it by its maximum."""

    divisors: tf.Tensor  # by role and product. 0 for an operand that was all zeros or not finite.
    is_unsound: tf.Tensor  # by product: 0, or else its cure

    @classmethod
    def blank(cls) -> StepObservation:
        return cls(tf.zeros([len(ROLES), MAX_PRODUCTS]), tf.zeros([MAX_PRODUCTS]))

    def with_doubts(self, doubts: Mapping[int, tf.Tensor]) -> StepObservation:
        """Takes whether some measured products, by their numbers, have lost digits."""
        if not doubts:
            return self
        cures = _maxima(tf.where([*doubts.values()], MEASURE_ANEW, 0.0), [*doubts], MAX_PRODUCTS)
        return self._replace(is_unsound=tf.maximum(self.is_unsound, cures))


def place_of(slot: tuple[int, int]) -> int:
    """Where the divisor of an operand with this role and product lies, once they are flat."""
    return slot[0] * MAX_PRODUCTS + slot[1]


def with_stored_weights(
    operands: Operands, data: Sequence[int], results: Sequence[tf.Tensor], terms: tf.Tensor
) -> tuple[Operands, tf.Tensor]:
    """Appends the weights that have no scale, as their products show them. Also returns the peaks.

    Such a weight stands as one slice, whose norm is its gain from the data to the result.

    Args:
        operands: Those that have a scale.
        data: For each such product, the position of its other operand.
        results: The first six fields of `Operands`, for the float16 results.
        terms: How many each product sums.
    """
    given = Operands(*(tf.gather(field, data) for field in operands))
    largest, _, total, _, _, size = results
    gain = tf.math.divide_no_nan(total, given.total) * tf.sqrt(given.size / size)
    smallest, one = tf.where(gain > 0, gain, math.inf), tf.ones_like(gain)
    finest = smallest * tf.math.rsqrt(terms)
    weights = Operands(gain, smallest, one * LARGEST_DIVISOR, finest, terms, terms, one, gain)
    joined = Operands(*(tf.concat(pair, 0) for pair in zip(operands, weights, strict=True)))
    return joined, largest * given.inverse_scale


def observe(
    operands: Operands,
    slots: Sequence[tuple[int, int]],
    products: Sequence[ObservedProduct],
    other_gradient: tf.Tensor | float,
    results: Results,
) -> StepObservation:
    """Judges a step.

    Args:
        operands: What was measured.
        slots: The role and the product of each operand that has a scale. Those come first.
        products: Those whose results are used.
        other_gradient: The size of the smallest weight gradient that no product here computes.
        results: Those of the products, in the same order.
    """
    a, b = (
        Operands(*(tf.gather(field, [product[i] for product in products]) for field in operands))
        for i in (1, 2)
    )
    root_terms = tf.sqrt(tf.stack([product.terms for product in products]))
    has_peak = [product.has_peak for product in products]
    peak = tf.minimum(
        tf.where(has_peak, results.peaks, 0.0) / a.inverse_scale / b.inverse_scale,
        a.total * b.total,
    )
    highest = tf.where(has_peak, peak, a.largest * b.largest)
    fits = tf.maximum(highest, tf.maximum(a.largest, b.largest)) <= _MAX_NORM

    rms_a, rms_b = (x.smallest * tf.math.rsqrt(x.slice_size) for x in (a, b))
    gain = tf.minimum(rms_b * root_terms, 1.0)  # from the first operand to the result
    forward = _is_near_target(a) & _is_near_target(b)
    forward &= tf.minimum(rms_a * gain, rms_b) >= _SMALLEST_FORWARD
    finest = tf.minimum(a.finest * tf.minimum(b.finest * root_terms, 1.0), b.finest)
    has_lost_vectors = fits & forward & (finest < SMALLEST_VECTOR)

    # The true size of each gradient, and what its weight gradient shows of it if that is less.
    size = a.total * tf.math.rsqrt(a.size) * a.inverse_scale
    shown = peak * a.inverse_scale * tf.math.rsqrt(b.largest**2 / b.slice_size) / root_terms
    size = tf.where(has_peak & (b.largest > 0), tf.minimum(size, shown), size)
    later = _smallest_later(size, products, other_gradient) / a.inverse_scale
    later = tf.where([p.needs_every_slice for p in products], 0.0, later)
    is_backward = [product.is_backward for product in products]
    has_lost_rows = is_backward & (a.finest * gain < _SMALLEST_BACKWARD)
    # The ratios to the usual row or column of a weight's gradient below which one may be rounding.
    rms = a.total * tf.math.rsqrt(a.size) * gain
    ratio = tf.math.divide_no_nan(_SMALLEST_LATER, rms)
    of_columns = ratio * tf.maximum(root_terms / _FEW_TERMS, 1.0)
    of_columns = tf.where([p.is_weight_gradient for p in products], of_columns, 0.0)
    by_column, by_row = results.doubts(of_columns, tf.where(has_lost_rows, ratio, 0.0))
    by_row |= has_lost_rows & (later * gain < _SMALLEST_LATER)
    # Measuring gives each row a scale, but not each column, nor each position of a convolution.
    needs_anew = by_column | (by_row & [p.has_taps and results.has_embedding for p in products])
    cures = tf.where(by_row, MEASURE_ALL, tf.where(fits & (is_backward | forward), 0.0, MEASURE))
    cures = tf.where(tf.where(is_backward, needs_anew, has_lost_vectors), MEASURE_ANEW, cures)

    # A gradient's divisor also keeps its weight gradient in range.
    scaled = Operands(*(field[: len(slots)] for field in operands))
    norms = tf.concat([scaled.largest, peak / _PEAK_OVER_NORM], 0)
    units = tf.concat([scaled.inverse_scale / scaled.target, a.inverse_scale / a.target], 0)
    places = list(map(place_of, slots))
    places += [places[product.first] for product in products]
    divisors = _maxima(norms * units, places, len(ROLES) * MAX_PRODUCTS)
    is_unsound = _maxima(cures, [p.number for p in products], MAX_PRODUCTS)
    return StepObservation(tf.reshape(divisors, [len(ROLES), -1]), is_unsound)


def _smallest_later(
    size: tf.Tensor, products: Sequence[ObservedProduct], other_gradient: tf.Tensor | float
) -> tf.Tensor:
    """For each product, how small the part of its gradient may be on which a later one depends.

    That is no less than the smallest later gradient. Nor is it less than its own after the steepest
    fall of a later one below those before it: a slow decline comes from the layers' gains.
    """
    numbers = sorted({p.number for p in products if p.is_backward}, reverse=True)
    places = [numbers.index(p.number) if p.is_backward else len(numbers) for p in products]
    if not numbers:
        return size
    own = tf.math.reciprocal(_maxima(1 / size, places, len(numbers) + 1))[:-1]
    following = tf.concat([own[1:], [other_gradient]], 0)
    # Row i has the products from i on, in the order of the backward pass.
    is_later = np.triu(np.ones([len(numbers)] * 2, bool))
    rows = tf.where(is_later, -own, -math.inf)
    rows = tf.pad(rows, [[0, 0], [_RECENT - 1, 0]], constant_values=-math.inf)
    lowest_of_late = -tf.nn.max_pool1d(rows[..., None], _RECENT, 1, "VALID")[..., 0]
    falls = tf.minimum(tf.math.divide_no_nan(following, lowest_of_late), 1.0)
    smallest, steepest = (
        tf.reduce_min(tf.where(is_later, x, math.inf), 1) for x in (following, falls)
    )
    found = tf.maximum(tf.minimum(own, smallest), own * steepest)
    return tf.gather(found, [min(place, len(numbers) - 1) for place in places])


def _is_near_target(x: Operands) -> tf.Tensor:
    is_near = (x.largest >= x.target * _MOST_BELOW_TARGET) & (x.smallest >= _SMALLEST_NORM)
    return is_near | tf.equal(x.largest, 0.0)


def _maxima(values: tf.Tensor, places: Sequence[int], length: int) -> tf.Tensor:
    """At each place, the largest value that names it, or 0. XLA fuses this, unlike a scatter."""
    members: list[list[int]] = [[] for _ in range(length)]
    for position, place in enumerate(places):
        members[place].append(position)
    table = np.full((length, max(map(len, members))), len(places), "int32")
    for row, positions in zip(table, members, strict=True):
        row[: len(positions)] = positions
    return tf.reduce_max(tf.gather(tf.concat([values, [0.0]], 0), table), 1)


def next_divisors(divisors: tf.Tensor, seen: tf.Tensor) -> tf.Tensor:
    """Those that follow a sound step."""
    following = tf.where(seen > 0, tf.maximum(seen, DECAY * divisors), divisors)
    return tf.clip_by_value(following, 1 / LARGEST_DIVISOR, LARGEST_DIVISOR)


def divisors_for_retake(before: np.ndarray, seen: np.ndarray) -> np.ndarray:
    """The divisors to try after an unsound step that had the divisors `before`.

    An overflow or a flush hides all the operands after it. Each of those moves as the last visible
    one did. Otherwise a deep model would need one retake for each layer.
    """
    factors = np.float64(seen) / before
    forward, backward = factors[:GRADIENT].T, factors[GRADIENT, ::-1, None]
    for in_order in (forward, backward):
        last = 1.0
        for row in in_order:
            visible = row[row > 0]
            row[row == 0] = last
            last = max(visible, key=lambda factor: abs(math.log(factor)), default=last)
    return np.clip(before * factors, 1 / LARGEST_DIVISOR, LARGEST_DIVISOR).astype("float32")
