"""Real images that need no download."""

from __future__ import annotations

import gzip
import math
import zlib
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tf_mixed.errors import UserError


class Images(NamedTuple):
    """Pixels from 0 to 1, of shape (examples, height, width), and labels from 0 to 9."""

    name: str
    x_train: np.ndarray
    y_train: np.ndarray
    x_test: np.ndarray
    y_test: np.ndarray


def digits() -> Images:
    try:
        from sklearn.datasets import load_digits
    except ImportError:
        raise UserError(
            "The demo needs scikit-learn for its images. Run `pip install scikit-learn`, or "
            "install tf-mixed with its [demo] extra."
        ) from None
    data = load_digits()
    order = np.random.default_rng(0).permutation(len(data.target))
    x, y = (data.images[order] / 16).astype("float32"), data.target[order]
    return Images("scikit-learn's digits", x[:1280], y[:1280], x[1280:], y[1280:])


def fashion_mnist(folder: Path) -> Images:
    """Reads the four IDX files, gzipped or not, from `folder` or a folder below it."""
    arrays = []
    for part in ("train", "t10k"):
        images, labels = _read(folder, f"{part}-images", 3), _read(folder, f"{part}-labels", 1)
        if len(images) != len(labels):
            raise UserError(f"{folder} has {len(images)} {part} images but {len(labels)} labels.")
        arrays += [images.astype("float32") / 255, labels.astype("int64")]
    return Images("Fashion-MNIST", *arrays)


def _read(folder: Path, stem: str, rank: int) -> np.ndarray:
    names = (f"{stem}[-.]idx{rank}-ubyte{suffix}" for suffix in ("", ".gz"))
    path = next((p for name in names for p in sorted(folder.rglob(name)) if p.is_file()), None)
    if path is None:
        raise UserError(
            f"{folder} has no file {stem}-idx{rank}-ubyte.gz. Debian's dataset-fashion-mnist "
            "puts the four files in /usr/share/datasets/fashion-mnist."
        )
    try:
        data = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
        magic, *shape = np.frombuffer(data, ">u4", count=rank + 1).tolist()
        if magic != 0x800 + rank:
            raise ValueError("it is not an IDX file of bytes")
        return np.frombuffer(data, np.uint8, math.prod(shape), 4 * (rank + 1)).reshape(shape)
    except (EOFError, OSError, ValueError, zlib.error) as error:
        raise UserError(f"{path} is damaged ({error}). Download it again.") from None
