"""Fashion-MNIST, by Zalando Research: 70,000 labelled pictures of clothes."""

from __future__ import annotations

import functools
import os
from pathlib import Path

import keras

from tf_mixed.demo.images import Images, fashion_mnist
from tf_mixed.errors import UserError

CLASSES = "T-shirt trouser pullover dress coat sandal shirt sneaker bag boot".split()
_DEBIAN = Path("/usr/share/datasets/fashion-mnist")


@functools.cache
def load() -> Images:
    """From the folder that `FASHION_MNIST` names, or Debian's, or else through Keras's download."""
    if folder := os.environ.get("FASHION_MNIST") or (_DEBIAN.is_dir() and _DEBIAN):
        return fashion_mnist(Path(folder))
    try:
        parts = keras.datasets.fashion_mnist.load_data()
    except Exception as error:  # Keras raises a bare Exception when a download fails
        raise UserError(
            f"Fashion-MNIST could not be downloaded ({error}). Install Debian's "
            "dataset-fashion-mnist, or set FASHION_MNIST to a folder with its four files."
        ) from None
    arrays = [a for x, y in parts for a in (x.astype("float32") / 255, y.astype("int64"))]
    return Images("Fashion-MNIST", *arrays)
