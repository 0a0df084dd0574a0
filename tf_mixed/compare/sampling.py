"""Samples of tensors, and their errors against float32's."""

from __future__ import annotations

import functools
import math

import numpy as np
import tensorflow as tf

_FILLER = 1e4  # a value this large, and this far above the small ones, may be a mask
NOT_FINITE = 1e3  # stands for the error of such a value


def sample(tensor: tf.Tensor, most: int) -> tf.Tensor:
    """The same entries of every tensor of this size. Their number is known in a graph too."""
    flat, size = tf.reshape(tensor, [-1]), tensor.shape.num_elements()
    if size is not None:
        return flat if size <= most else tf.gather(flat, places(size, most))
    shares = np.random.default_rng(0).random(most)
    indices = tf.cast(shares * tf.cast(tf.size(flat, tf.int64), tf.float64), tf.int64)
    return tf.gather(tf.concat([flat, tf.zeros(1, flat.dtype)], 0), indices)  # it may be empty


def as_compared(values: np.ndarray) -> np.ndarray:
    """Floats in a type whose squares stay in range."""
    values = np.r_[values.real, values.imag] if values.dtype.kind == "c" else values
    return values.astype("float64") if values.dtype.kind == "f" else values


@functools.lru_cache(256)
def places(size: int, count: int) -> np.ndarray:
    """Where a flat tensor is sampled."""
    return np.arange(size) if size <= count else np.random.default_rng(0).integers(0, size, count)


def error(found: np.ndarray, exact: np.ndarray, least: float = 0.0) -> float:
    """The relative error where `exact` is finite, with a root mean square of at `least` that.

    For whole numbers it is the share that differs, less one: a near tie may go either way.
    """
    if found.shape != exact.shape:
        return 1.0
    if exact.dtype.kind != "f":
        return max(int(np.count_nonzero(found != exact)) - 1, 0) / max(exact.size, 1)
    found, exact = found[is_finite := np.isfinite(exact)], exact[is_finite]
    if not np.isfinite(found).all():
        return NOT_FINITE
    if not (sizes := np.abs(exact)).any():
        return 0.0
    if sizes.max() < _FILLER:
        return min(NOT_FINITE, relative_error(found, exact, least))
    # A filler such as -1e9 would hide the error in all the real values.
    is_real = sizes < _FILLER * max(float(np.percentile(sizes[sizes > 0], 10)), 1)
    pairs = ((found, exact), (found[is_real], exact[is_real]))
    return min(NOT_FINITE, max(relative_error(*pair, least) for pair in pairs))


def relative_error(found: np.ndarray, exact: np.ndarray, least: float = 0.0) -> float:
    """Of finite values. It is 0 where there is nothing to measure against."""
    return rms(found - exact) / (max(rms(exact), least) or math.inf)


def rms(values: np.ndarray) -> float:
    return math.sqrt(np.square(values, dtype=float).sum() / values.size) if values.size else 0.0
