"""Reduces many small tensors at once. On a card, each would otherwise take a kernel of its own."""

from __future__ import annotations

import bisect
import functools
import math
from collections.abc import Sequence
from typing import final

import tensorflow as tf

from tf_mixed.graph import walk

_LENGTHS = (2**14, 2**18)  # they divide the tensors into kinds, each padded to one length
_RUN = 4
_MOST_INPUTS = 64  # XLA gives a kernel at most 96


@final
class Packed:
    """Tensors without negative entries. Each attribute and result has one value for each.

    Attributes:
        largest: Its maximum.
        least: Its least positive entry, or inf.
        total: Its sum.
        sizes: The number of its entries, and at least 1.
    """

    def __init__(self, tensors: Sequence[tf.Tensor]) -> None:
        vectors = [tf.reshape(tensor, [-1]) for tensor in tensors]
        kinds = [bisect.bisect_left(_LENGTHS, walk.estimated_size(vector)) for vector in vectors]
        by_length = ([i for i, x in enumerate(kinds) if x == kind] for kind in sorted(set(kinds)))
        self._groups = [chunk for members in by_length for chunk in chunks(members)]
        self._tables = [_padded_stack([vectors[i] for i in group]) for group in self._groups]
        self.sizes = tf.maximum(tf.cast([tf.size(vector) for vector in vectors], tf.float32), 1.0)
        self.largest = self._in_order([tf.reduce_max(table, 1) for table in self._tables])
        self.total = self._in_order([tf.reduce_sum(table, 1) for table in self._tables])
        positive = (tf.where(table > 0, table, math.inf) for table in self._tables)
        self.least = self._in_order([tf.reduce_min(table, 1) for table in positive])

    def share_below(self, bounds: tf.Tensor) -> tf.Tensor:
        """The share of its positive entries that lie below its bound."""
        below, positive = [], []
        for group, table in zip(self._groups, self._tables, strict=True):
            is_below = (table > 0) & (table < tf.gather(bounds, group)[:, None])
            below.append(tf.reduce_sum(tf.cast(is_below, tf.float32), 1))
            positive.append(tf.reduce_sum(tf.cast(table > 0, tf.float32), 1))
        return self._in_order(below) / tf.maximum(self._in_order(positive), 1.0)

    def least_run(self) -> tf.Tensor:
        """The least maximum of four positive entries that lie side by side, or inf."""
        found = []
        for group, table in zip(self._groups, self._tables, strict=True):
            runs = tf.reshape(table, [len(group), -1, _RUN])
            entries = tf.unstack(tf.where(runs > 0, runs, math.inf), axis=2)
            found.append(tf.reduce_min(functools.reduce(tf.maximum, entries), 1))
        return self._in_order(found)

    def _in_order(self, of_groups: Sequence[tf.Tensor]) -> tf.Tensor:
        order = [i for group in self._groups for i in group]
        return tf.gather(tf.concat(of_groups, 0), sorted(range(len(order)), key=order.__getitem__))


def chunks(items: Sequence[int]) -> list[Sequence[int]]:
    return [items[i : i + _MOST_INPUTS] for i in range(0, len(items), _MOST_INPUTS)]


def _padded_stack(vectors: Sequence[tf.Tensor]) -> tf.Tensor:
    lengths = [tf.size(v) if v.shape[0] is None else v.shape[0] for v in vectors]
    is_static = all(isinstance(length, int) for length in lengths)
    width = max(1, *lengths) if is_static else tf.reduce_max([1, *lengths])
    width += -width % _RUN
    return tf.stack([tf.pad(v, [[0, width - n]]) for v, n in zip(vectors, lengths, strict=True)])
