"""Max pooling, with the same gradient in a form that XLA can fuse.

XLA's own form stores four indices for each window, and scatters into a float32 tensor of the
input's size. This one stores a byte for each window, and is computed where it is read.
"""

from __future__ import annotations

import contextlib
import contextvars
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from tf_mixed import scopes
from tf_mixed.autocasting import gradients
from tf_mixed.compat import patches, tf_tapes, tf_xla

_LARGEST_WINDOW = 9
_IS_ON = contextvars.ContextVar("fuses_pooling", default=False)

Pair = Sequence[int]  # for the height and the width


def fused(is_on: bool) -> contextlib.AbstractContextManager[None]:
    _install()
    return scopes.assigned(_IS_ON, is_on)


@functools.cache
def _install() -> None:
    gradients.install(_RULE)
    patches.install("MaxPool", _diverted)


def _diverted(function: Callable[..., tf.Tensor]) -> Callable[..., tf.Tensor]:
    @tf.autograph.experimental.do_not_convert
    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> tf.Tensor:
        pooled = function(*args, **kwargs)
        if not (_IS_ON.get() and tf_xla.will_be_compiled() and _suits(pooled.op)):
            return pooled
        return _with_gradient(pooled)

    return wrapper


def _suits(op: tf.Operation) -> bool:
    """Whether it pools float32 images of a known size, in small windows and without padding."""
    images, pooled = op.inputs[0], op.outputs[0]
    window, strides = op.get_attr("ksize"), op.get_attr("strides")
    if images.dtype != tf.float32 or op.get_attr("data_format") != b"NHWC":
        return False
    if not images.shape[1:].is_fully_defined() or op.get_attr("padding") == b"EXPLICIT":
        return False
    spans = [(pooled.shape[i] - 1) * strides[i] + window[i] for i in (1, 2)]
    return (
        window[::3] == strides[::3] == [1, 1]
        and 1 < window[1] * window[2] <= _LARGEST_WINDOW
        and all(window[i] <= span <= images.shape[i] for i, span in zip((1, 2), spans, strict=True))
    )


def _with_gradient(pooled: tf.Tensor) -> tf.Tensor:
    """If TensorFlow drops this gradient, it takes that of `pooled`, which has the same value."""
    images = pooled.op.inputs[0]
    window, strides = (pooled.op.get_attr(name)[1:3] for name in ("ksize", "strides"))
    with tf_tapes.not_recorded():
        winners = _winners(images, window, strides, pooled.shape[1:3])
    settings = [window, strides, images.shape[1:3].as_list()]
    return gradients.attach(_RULE, settings, pooled, [images], [winners])


def _gradient(
    settings: Sequence[Pair], tensors: Sequence[tf.Tensor], upstream: tf.Tensor
) -> gradients.Gradients:
    return [_spread(upstream, tensors[1], *settings)]


_RULE = gradients.Rule("max_pooling/1", _gradient)


def _winners(images: tf.Tensor, window: Pair, strides: Pair, counts: Pair) -> tf.Tensor:
    """Where in each window its first maximum lies, counted row by row."""
    rows, columns = (
        [slice(start, start + (count - 1) * stride + 1, stride) for start in range(length)]
        for length, stride, count in zip(window, strides, counts, strict=True)
    )
    best, *others = (images[:, row, column] for row, column in itertools.product(rows, columns))
    winners = tf.zeros([], tf.int8)
    for place, other in enumerate(others, 1):
        wins = ~(best >= other)  # as XLA's own form compares, which matters for a NaN
        best = tf.where(wins, other, best)
        winners = tf.where(wins, tf.constant(place, tf.int8), winners)
    # Store them: if each kernel computed them again, its rounding could break a tie differently.
    return tf_xla.optimization_barrier(winners)


def _spread(
    upstream: tf.Tensor, winners: tf.Tensor, window: Pair, strides: Pair, size: Pair
) -> tf.Tensor:
    """Sends each gradient to its window's maximum, in tiles of the strides' size.

    The tiles at one offset within all windows do not overlap, so each offset gives one dense term.
    """
    _, rows, columns, channels = winners.shape
    terms = []
    for top, left in itertools.product(*map(range, (0, 0), window, strides)):
        places = [
            i * window[1] + j if i < window[0] and j < window[1] else -1
            for i in range(top, top + strides[0])
            for j in range(left, left + strides[1])
        ]
        tile = tf.constant(places, tf.int8, [strides[0], 1, strides[1], 1])
        won = tf.equal(winners[:, :, None, :, None], tile)
        tiles = tf.where(won, upstream[:, :, None, :, None], 0.0)
        term = tf.reshape(tiles, [-1, rows * strides[0], columns * strides[1], channels])
        term = term[:, : size[0] - top, : size[1] - left]
        terms.append(_padded(term, top, left, size))
    return tf.add_n(terms)


def _padded(images: tf.Tensor, top: int, left: int, size: Pair) -> tf.Tensor:
    """Like `tf.pad`, of which TensorFlow cannot take a third derivative under XLA."""
    _, height, width, channels = images.shape
    return tf.raw_ops.StridedSliceGrad(
        shape=[tf.shape(images)[0], *size, channels],
        begin=[0, top, left],
        end=[0, top + height, left + width],
        strides=[1, 1, 1],
        dy=images,
        end_mask=1,
    )
