"""Reduces a tensor to a few numbers inside the graph, so that none need be kept."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from tf_mixed import floats

EXPONENT_BIAS = 127


class Range(NamedTuple):
    """Magnitudes. `largest` is inf if an entry is not finite, `smallest` if all are zero."""

    smallest: float = math.inf
    largest: float = 0.0

    def merged(self, other: Range) -> Range:
        return Range(min(self.smallest, other.smallest), max(self.largest, other.largest))


def magnitude_range(tensor: tf.Tensor) -> tf.Tensor:
    """The two numbers of a `Range`."""
    magnitudes = tf.abs(tensor)
    infinity = tf.constant(math.inf, tensor.dtype)
    smallest = tf.reduce_min(tf.where(magnitudes > 0, magnitudes, infinity))
    largest = tf.reduce_max(tf.where(tf.math.is_nan(magnitudes), infinity, magnitudes))
    return tf.maximum(tf.cast(tf.stack([smallest, largest]), tf.float32), 0.0)


def exponent_counts(tensor: tf.Tensor) -> tf.Tensor:
    """How many entries have each biased float32 exponent. Zeros fall in bin 0."""
    bits = tf.bitcast(tf.abs(tf.cast(tensor, tf.float32)), tf.int32)
    exponents = tf.reshape(tf.bitwise.right_shift(bits, 23), [-1])
    return tf.math.bincount(exponents, minlength=256, maxlength=256, dtype=tf.int64)


def histogram(counts: np.ndarray) -> dict[int, int]:
    return {int(i) + 1 - EXPONENT_BIAS: int(counts[i + 1]) for i in np.flatnonzero(counts[1:255])}


def comparison(gradient: np.ndarray, reference: np.ndarray) -> np.ndarray:
    """Sums for `Accuracy.of`, in float64 since the squares of small gradients underflow."""
    reference = reference.astype(np.float64)
    flushed = np.count_nonzero((gradient == 0) & (reference != 0))
    with np.errstate(invalid="ignore", over="ignore"):
        error = np.sum(np.square(gradient - reference))
    return np.array([error, np.sum(np.square(reference)), flushed, reference.size])


def headroom(largest: float) -> float | None:
    """By how many powers of two a value may grow before float16 overflows."""
    return math.log2(floats.FLOAT16_MAX) - math.log2(largest) if largest > 0 else None
