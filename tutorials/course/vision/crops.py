"""ImageNet's usual crops. Both return a square of pixels from 0 to 1."""

from __future__ import annotations

import tensorflow as tf


def crop(image: tf.Tensor, size: int, seed: tf.Tensor | None) -> tf.Tensor:
    """A random part, perhaps mirrored, or without a seed the centre."""
    part = _centre(image) if seed is None else _random_part(image, seed)
    return tf.image.resize(part, (size, size), antialias=True) / 255


def _centre(image: tf.Tensor) -> tf.Tensor:
    side = tf.maximum(tf.reduce_min(tf.shape(image)[:2]) * 7 // 8, 1)
    return tf.image.resize_with_crop_or_pad(image, side, side)


def _random_part(image: tf.Tensor, seed: tf.Tensor) -> tf.Tensor:
    for_box, for_mirror = tf.unstack(tf.random.split(seed))
    begin, extent, _ = tf.image.stateless_sample_distorted_bounding_box(
        tf.shape(image),
        tf.zeros((1, 0, 4)),
        for_box,
        min_object_covered=0.08,
        area_range=(0.08, 1),
        use_image_if_no_bounding_boxes=True,
    )
    part = tf.ensure_shape(tf.slice(image, begin, extent), (None, None, 3))
    return tf.image.stateless_random_flip_left_right(part, for_mirror)
