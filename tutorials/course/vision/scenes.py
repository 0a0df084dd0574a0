"""Composes scenes of one to three Fashion-MNIST items, with exact masks and boxes."""

from __future__ import annotations

import functools
from typing import NamedTuple

import numpy as np
from PIL import Image

from course.vision import fashion

SIZE, MOST_ITEMS = 48, 3


class Scenes(NamedTuple):
    images: np.ndarray  # (scenes, SIZE, SIZE, 1), from 0 to 1
    masks: np.ndarray  # (scenes, SIZE, SIZE): 0 for the background, or 1 + the class
    objects: np.ndarray  # (scenes, MOST_ITEMS, 5): see `boxes.py`


def compose(items: np.ndarray, labels: np.ndarray, count: int, seed: int) -> Scenes:
    random = np.random.default_rng(seed)
    images = random.uniform(0, 0.15, (count, SIZE, SIZE)).astype("float32")
    masks = np.zeros((count, SIZE, SIZE), "int32")
    objects = np.zeros((count, MOST_ITEMS, 5), "float32")
    for image, mask, listed in zip(images, masks, objects, strict=True):
        placed = 0
        for index in random.integers(len(items), size=2 * MOST_ITEMS):
            side = int(random.integers(16, 29))
            top, left = random.integers(SIZE - side + 1, size=2)
            layer = np.zeros_like(image)
            item = Image.fromarray(items[index]).resize((side, side), Image.Resampling.BILINEAR)
            layer[top : top + side, left : left + side] = item
            shape = layer > 0.1
            if placed == MOST_ITEMS or not shape.any() or mask[shape].any():
                continue  # no item hides another
            image[shape], mask[shape] = layer[shape], labels[index] + 1
            rows, columns = np.nonzero(shape)
            box = np.array([rows.min(), columns.min(), rows.max() + 1, columns.max() + 1]) / SIZE
            listed[placed] = *box, labels[index] + 1
            placed += 1
    return Scenes(images[..., None], masks, objects)


@functools.cache
def default() -> tuple[Scenes, Scenes]:
    """Scenes for training and for validation, which share no item."""
    data = fashion.load()
    return compose(data.x_train, data.y_train, 8000, 0), compose(data.x_test, data.y_test, 1000, 1)
