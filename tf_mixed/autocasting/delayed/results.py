"""What the results of a backward pass show of its rounding: their peaks, rows and columns.

A row or a column of a weight's gradient is *doubtful* if it lies so far below the usual one that
it may consist of rounding. A doubtful one makes the step unsound if

    it is a row of an embedding,
    or it is one of four columns side by side, as when an expert's gate is nearly shut,
    or one in sixteen of the same gradient is,
    or the rounding is large enough for an optimizer such as Adam to follow it.

That leaves out the few units of any ReLU network that only an easy example has reached.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, final

import tensorflow as tf

from tf_mixed.autocasting.delayed.packing import Packed

_MANY = 1 / 16
_SIGNIFICANT = 1e-5  # for the bound of doubt. The rounding is then under half of Adam's epsilon.
_SHORT = 4  # entries of a row. Fewer may all be near zero by chance.


@final
class Results:
    """Takes magnitudes of each product's result, and each gradient with its variable.

    For a weight gradient, those magnitudes are the peaks of its columns.

    Attributes:
        peaks: The largest true magnitude in each product's result, or inf.
        has_embedding: Whether any gradient is sparse.
    """

    def __init__(self, of_products: Sequence[tf.Tensor], pairs: Sequence[tuple[Any, Any]]) -> None:
        pairs = [(g, v) for g, v in pairs if isinstance(g, tf.IndexedSlices) or len(v.shape) > 1]
        rows = [tf.zeros([1]), *(_row_peaks(g, tuple(v.shape)) for g, v in pairs)]
        self._count, self._packed = len(of_products), Packed([*of_products, *rows])
        self._is_sparse = [False] * (self._count + 1)
        self._is_sparse += [isinstance(gradient, tf.IndexedSlices) for gradient, _ in pairs]
        self.has_embedding = any(self._is_sparse)
        self.peaks = self._packed.largest[: self._count]

    def doubts(self, of_columns: tf.Tensor, of_rows: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """For each product, whether a column that counts is doubtful, and whether a row is.

        Each argument has the ratio to the usual one below which the product puts one in doubt.
        """
        largest, least, count = self._packed.largest, self._packed.least, self._count
        others = tf.fill([len(self._is_sparse) - count], tf.reduce_max(of_rows))
        mean = self._packed.total / self._packed.sizes
        # This bounds their root mean square, without a square that could leave the range. A
        # gradient that is not finite is skipped, or else has overflowed, which shows in its peak.
        usual = tf.where(mean < math.inf, tf.sqrt(largest) * tf.sqrt(mean), 0.0)
        bounds = tf.minimum(tf.concat([of_columns, others], 0), 1.0) * usual
        counts = self._is_sparse | (bounds >= _SIGNIFICANT)
        counts |= self._packed.share_below(bounds) >= _MANY
        counts |= (self._packed.least_run() < bounds) & (tf.range(len(self._is_sparse)) < count)
        is_doubtful = counts & (least < bounds)
        lowest = tf.reduce_min(tf.where(is_doubtful, least / usual, 1.0)[count:])
        return is_doubtful[:count], of_rows > lowest


def _row_peaks(gradient: Any, shape: tuple[int, ...]) -> tf.Tensor:
    """The largest magnitude in each row. Very short rows of a kernel count together."""
    if isinstance(gradient, tf.IndexedSlices):
        values, first = tf.reshape(gradient.values, [-1, *shape[1:]]), 1
    else:
        long_enough = (axis for axis in range(len(shape)) if math.prod(shape[axis:]) >= _SHORT)
        values, first = tf.reshape(gradient, shape), max(long_enough, default=0)
    return tf.cast(tf.reduce_max(tf.abs(values), [*range(first, len(shape))]), tf.float32)
