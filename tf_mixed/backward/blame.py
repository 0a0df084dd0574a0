"""Turns the magnitudes measured along a backward pass into one peak per slot."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import tensorflow as tf

from tf_mixed.backward.plan import Site, Watch


class Measurement(NamedTuple):
    """A magnitude: inf if an infinity was seen, and otherwise NaN if a NaN was."""

    magnitude: tf.Tensor
    watch: Watch
    site: int | None = None  # the site whose input this is


def peaks_by_slot(
    measurements: Sequence[Measurement], sites: Sequence[Site], slots: int
) -> tf.Tensor:
    """The largest float16 value that each slot's sites led to; inf where an overflow began."""
    edges = [(i, source) for i, m in enumerate(measurements) for source in sorted(m.watch.sources)]
    if not edges:
        return tf.zeros([slots])
    measured, sources = (list(column) for column in zip(*edges, strict=True))
    input_of = {m.site: i for i, m in enumerate(measurements)}
    magnitudes = tf.stack([m.magnitude for m in measurements])
    bad = tf.cast(~tf.math.is_finite(magnitudes), tf.float32)

    # A bad value says nothing about sites when one of them was handed a bad gradient.
    bad_sources = tf.gather(bad, [input_of[source] for source in sources])
    inherited = tf.math.unsorted_segment_sum(bad_sources, measured, len(measurements)) > 0
    # A site's fast maximum may miss a NaN in its input, so a NaN convicts only at its first sight.
    first = tf.equal(tf.range(len(measurements), dtype=tf.int64), tf.argmax(bad))
    began = (bad > 0) & ~inherited & (tf.math.is_inf(magnitudes) | first)

    limits = tf.constant([m.watch.limits_size for m in measurements]) & tf.equal(bad, 0)
    peaks = tf.where(began, math.inf, tf.where(limits, magnitudes, 0.0))
    source_slots = [sites[source].slot for source in sources]
    return tf.maximum(
        tf.math.unsorted_segment_max(tf.gather(peaks, measured), source_slots, slots), 0.0
    )
