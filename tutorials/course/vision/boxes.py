"""Boxes and anchors.

A box is (top, left, bottom, right), in shares of the image. An object is a box and 1 + its class.
Rows of zeros pad an image's objects.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

# The height and width of a cell's anchors, in cells.
SHAPES = [(side * r, side / r) for side in (2, 2.8) for r in (1, math.sqrt(2), math.sqrt(0.5))]
_SPREAD = (0.1, 0.1, 0.2, 0.2)  # brings typical offsets near 1


def anchors(grids: Sequence[int]) -> np.ndarray:
    """The anchors of square feature maps of these sides, in the order of their outputs."""
    found = []
    for grid in grids:
        for y, x, (height, width) in itertools.product(range(grid), range(grid), SHAPES):
            centre, half = np.array([y, x]) + 0.5, np.array([height, width]) / 2
            found.append(np.concatenate([centre - half, centre + half]) / grid)
    return np.array(found, "float32")


def _centre_and_size(boxes: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    return (boxes[..., :2] + boxes[..., 2:4]) / 2, boxes[..., 2:4] - boxes[..., :2]


def overlaps(first: tf.Tensor, second: tf.Tensor) -> tf.Tensor:
    """Intersection over union, of shape (..., boxes of the first, boxes of the second)."""
    a, b = first[..., :, None, :], second[..., None, :, :]
    sides = tf.minimum(a[..., 2:4], b[..., 2:4]) - tf.maximum(a[..., :2], b[..., :2])
    both = tf.reduce_prod(tf.maximum(sides, 0), -1)
    area_a, area_b = (tf.reduce_prod(_centre_and_size(boxes)[1], -1) for boxes in (a, b))
    return tf.math.divide_no_nan(both, area_a + area_b - both)


def encode(boxes: tf.Tensor, anchors: np.ndarray) -> tf.Tensor:
    (centre, size), (origin, unit) = _centre_and_size(boxes), _centre_and_size(anchors)
    stretch = tf.math.log(tf.maximum(size, 1e-6) / unit)  # padding has no size
    return tf.concat([(centre - origin) / unit, stretch], -1) / _SPREAD


def decode(offsets: tf.Tensor, anchors: np.ndarray) -> tf.Tensor:
    (origin, unit), offsets = _centre_and_size(anchors), tf.multiply(offsets, _SPREAD)
    centre, size = origin + offsets[..., :2] * unit, tf.exp(offsets[..., 2:]) * unit
    return tf.concat([centre - size / 2, centre + size / 2], -1)


def match(objects: tf.Tensor, anchors: np.ndarray) -> tf.Tensor:
    """For each image and anchor, the object that it should find, or zeros."""
    overlap = overlaps(anchors, objects)
    # Every object gets its best anchors, however poor they are.
    is_best = (overlap == tf.reduce_max(overlap, 1, keepdims=True)) & (overlap > 0)
    overlap += tf.cast(is_best, tf.float32)
    chosen = tf.gather(objects, tf.argmax(overlap, 2), batch_dims=1)
    return tf.where(tf.reduce_max(overlap, 2, keepdims=True) >= 0.5, chosen, 0.0)
