"""Turns the magnitudes measured along a backward pass into an observation for each variable.

Each body gives a table, with the fields of `SiteReport` and a row for each site, followed
by one row for what it measured at the outer scale, and by the tables of its blocks. Tables
of several trips through a loop combine by their maximum.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import tensorflow as tf

from tf_mixed import floats
from tf_mixed.optimizers.per_layer.backward.plan import Origin, Plan
from tf_mixed.optimizers.per_layer.rules.layers import LayerObservation, SiteReport

_FIELDS = len(SiteReport._fields)
# A tensor whose largest entry lies below this, at a site's scale, is near the end of float16.
_NEAR_UNDERFLOW = 2.0**-7
# The magnitude that is assumed for an infinity. The next step measures the real one.
_OVERFLOWED = 2.0**25
# An overflow that no scale cures must not push a gradient out of float16's range.
_HIGHEST_GUESSED_GAIN = 2.0**30
_LARGEST_TABLE = 2**14


class _Reading(NamedTuple):
    tensor: tf.Tensor
    origin: Origin
    stored_at: int | None = None  # the site at whose scale it must fit into float16
    is_narrow: bool = False


class Log:
    """Collects what one body measures."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.sites: list[tuple[tf.Tensor, tf.Tensor, tf.Tensor]] = []
        self.readings: list[_Reading] = []
        self.exits: list[tf.Tensor] = []
        self.sizes: list[tf.Tensor] = []
        self.blocks: list[tf.Tensor] = []

    def site(self, scale: tf.Tensor, reference: tf.Tensor, peak: tf.Tensor) -> None:
        self.sites.append((scale, reference, peak))

    def scale_of(self, site: int) -> tf.Tensor:
        return self.sites[site][0]

    def product(self, site: int, narrow: tf.Tensor) -> None:
        self.readings.append(_Reading(narrow, self._after(site), site, True))

    def sum(self, site: int, wide: tf.Tensor) -> None:
        self.readings.append(_Reading(wide, self._after(site), site))

    def end(self, origin: Origin, wide: tf.Tensor) -> None:
        self.readings.append(_Reading(wide, origin))

    def _after(self, site: int) -> Origin:
        return Origin(frozenset({site}), self.plan.sites[site].origin.roots)

    def exit(self, wide: tf.Tensor) -> None:
        """Notes a gradient that is cast to float16 at the outer scale."""
        self.exits.append(_finite_peak(wide))

    def size(self, wide: tf.Tensor) -> None:
        """Notes a gradient that one scale would hold in float16."""
        self.sizes.append(_finite_peak(wide))

    def block(self, table: tf.Tensor) -> None:
        self.blocks.append(table)

    def table(self) -> tf.Tensor:
        sites = [self._site_rows()] if self.sites else []
        return tf.concat([*sites, self._outer_row(), *self.blocks], 0)

    def _outer_row(self) -> tf.Tensor:
        if not self.exits + self.sizes:
            return tf.zeros([1, _FIELDS])
        overflowed = tf.cast(tf.reduce_max([0.0, *self.exits]) > floats.FLOAT16_MAX, tf.float32)
        peak = tf.reduce_max(self.exits + self.sizes)
        return tf.stack(SiteReport(0.0, overflowed, peak, overflowed, 0.0))[None]

    def _site_rows(self) -> tf.Tensor:
        count = len(self.sites)
        scale, reference, own = (tf.stack(column) for column in zip(*self.sites, strict=True))
        pairs = zip(self.sites, self.plan.sites, strict=True)
        readings = [_Reading(peak, site.origin, site.number) for (*_, peak), site in pairs]
        readings += self.readings

        # From here on, peaks are at the tape's scale. The last entry pads the tables of indices.
        divisors = [*(r.stored_at if r.is_narrow else count for r in readings), count]
        peak = tf.concat(
            [own, floats.peaks([reading.tensor for reading in self.readings]), [0.0]], 0
        )
        peak /= tf.gather(tf.concat([scale, [1.0]], 0), divisors)
        peak = tf.maximum(peak, 0.0)  # that of an empty tensor is -inf
        bad = ~tf.math.is_finite(peak)
        peak = tf.where(bad, 0.0, peak)
        own = peak[:count]
        overflowed = own * scale > floats.FLOAT16_MAX

        # A bad value says nothing about the sites before it if one of them was bad already.
        was_bad = tf.concat([bad[:count] | overflowed, [False]], 0)
        sources = [*(reading.origin.sources for reading in readings), frozenset[int]()]
        began = bad & ~tf.reduce_any(tf.gather(was_bad, _padded(sources, count)), 1)

        stored: list[set[int]] = [set() for _ in range(count)]
        fed: list[set[int]] = [set() for _ in range(count)]
        reached: list[set[int]] = [{site} for site in range(count)]
        for i, reading in enumerate(readings):
            if reading.stored_at is not None:
                stored[reading.stored_at].add(i)
            if reading.is_narrow or not self.plan.measures_all:
                for site in reading.origin.sources:
                    fed[site].add(i)
            for site in reading.origin.sources | reading.origin.roots:
                reached[site].add(i)

        largest = _maxima(peak, stored)
        blamed = _maxima(tf.cast(began, tf.float32), fed) > 0
        near_underflow = scale < _NEAR_UNDERFLOW * _maxima(tf.math.reciprocal_no_nan(peak), reached)
        guess = tf.minimum(_OVERFLOWED / scale, _HIGHEST_GUESSED_GAIN * own)
        overflow = tf.where(overflowed, _OVERFLOWED / scale, tf.where(blamed, guess, 0.0))
        report = SiteReport(
            gain=tf.math.divide_no_nan(largest, reference),
            overflow_gain=tf.math.divide_no_nan(overflow, reference),
            peak=largest,
            inverse_scale=1 / scale,
            near_underflow=tf.cast(near_underflow, tf.float32),
        )
        # A site that saw only zeros, or a gradient that was bad already, reports nothing.
        return tf.where(own[:, None] > 0, tf.stack(report, axis=1), 0.0)


def blank(plan: Plan) -> tf.Tensor:
    """The table of a body that did not run."""
    return tf.zeros([sum(len(part.sites) + 1 for part in plan.with_blocks()), _FIELDS])


def by_column(plan: Plan, table: tf.Tensor, columns: int) -> LayerObservation:
    """Its figures are relative to the outer scale, which the caller takes into account."""
    rows: list[set[int]] = [set() for _ in range(columns)]
    feeding: list[set[int]] = [set() for _ in range(columns)]
    first = 0
    for part in plan.with_blocks():
        for site in part.sites:
            rows[site.column].add(first + site.number)
        for column, number in part.feeders.items():
            feeding[column] = {first + number}  # a block's site lies nearer than one before it
        first += len(part.sites) + 1
        rows[0].add(first - 1)
    inverse_scale = SiteReport(*tf.unstack(table, axis=1)).inverse_scale
    sites = SiteReport(*tf.unstack(_maxima(table, rows), axis=1))
    return LayerObservation(sites, _maxima(inverse_scale, feeding))


def _finite_peak(wide: tf.Tensor) -> tf.Tensor:
    # An infinity that is there in float32 too has nothing to do with the scale.
    return floats.largest_magnitude(tf.where(tf.math.is_finite(wide), wide, 0.0))


def _padded(groups: Sequence[frozenset[int] | set[int]], filler: int) -> list[list[int]]:
    width = max(1, *map(len, groups))
    return [[*sorted(group), *[filler] * (width - len(group))] for group in groups]


def _maxima(values: tf.Tensor, groups: Sequence[set[int]]) -> tf.Tensor:
    """For each group of indices, the largest of those non-negative values, or 0."""
    if any(groups) and len(groups) * max(map(len, groups)) > _LARGEST_TABLE:
        owners, indices = zip(
            *((n, i) for n, group in enumerate(groups) for i in group), strict=True
        )
        found = tf.math.unsorted_segment_max(tf.gather(values, indices), owners, len(groups))
        return tf.maximum(found, 0.0)
    # XLA fuses this form with the ops after it, which it cannot do for a segment maximum.
    padded = tf.concat([values, tf.zeros_like(values[:1])], 0)
    return tf.reduce_max(tf.gather(padded, _padded(groups, values.shape[0])), axis=1)
