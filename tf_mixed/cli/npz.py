"""Finds the inputs and targets in an `.npz` file."""

from __future__ import annotations

import math
import tokenize
import zipfile
import zlib
from pathlib import Path
from typing import Any

import keras
import numpy as np
from numpy.lib import format as npy

from tf_mixed.compat import keras_models
from tf_mixed.errors import UserError

# In order of preference, and in any case of letters.
_NAMES = (
    *(("x", "y"), ("x_train", "y_train"), ("train_x", "train_y"), ("x_test", "y_test")),
    *(("inputs", "targets"), ("images", "labels"), ("features", "labels"), ("data", "labels")),
)
# What `zipfile` raises. A damaged flag can ask for a password or an unknown compression.
_DAMAGE = (EOFError, RuntimeError, ValueError, zipfile.BadZipFile, zlib.error)
_FIX = "Save the batch with `np.savez('batch.npz', x=x, y=y)`."


def read(path: Path, model: keras.Model) -> tuple[Any, Any]:
    """The inputs and the targets, which are None if the file has none."""
    if path.is_file() and not zipfile.is_zipfile(path):
        raise UserError(f"{path} is truncated, or is no .npz file. {_FIX}")
    try:
        archive = zipfile.ZipFile(path)
    except _DAMAGE:
        raise UserError(f"The directory of {path} is damaged. {_FIX}") from None
    with archive:
        members = {member.filename.removesuffix(".npy"): member for member in archive.infolist()}
        x, y = (
            [_array(archive, members[name], f"{name!r} in {path}") for name in names]
            for names in _choose(path, list(members), model)
        )
    symbolic = keras_models.input_structure(model)
    if isinstance(symbolic, dict) and len(symbolic) == len(x):
        return keras.tree.pack_sequence_as(symbolic, x), _one_or_all(y)
    return _one_or_all(x), _one_or_all(y)


def _choose(path: Path, names: list[str], model: keras.Model) -> tuple[list[str], list[str]]:
    inputs = [tensor.name for tensor in keras_models.symbolic_inputs(model)]
    outputs = keras_models.output_names(model)
    if names and names == [f"arr_{index}" for index in range(len(names))]:
        count = len(inputs) or 1
        if len(names) not in (count, count + (len(outputs) or 1)):
            raise UserError(
                f"{path} holds {len(names)} unnamed arrays, and it is not clear which are the "
                f"inputs and which the targets. {_FIX}"
            )
        return names[:count], names[count:]

    spelled = {name.lower(): name for name in names}
    for x, y in _NAMES:
        if x in spelled and len(inputs) < 2:
            chosen = [spelled[x]]
            if y in spelled:
                return chosen, [spelled[y]]
            break
    else:
        if not inputs or not set(inputs) <= set(names):
            raise UserError(
                f"{path} holds the arrays {names}, and none is named as an input. {_FIX} For "
                f"several inputs or outputs, use the model's names: {inputs + outputs}."
            )
        chosen = inputs
    if outputs and set(outputs) <= set(names):
        return chosen, outputs
    rest = [name for name in names if name not in chosen]
    if len(rest) > 1:
        raise UserError(f"{path} holds {rest}, and it is not clear which are the targets. {_FIX}")
    return chosen, rest


def _array(archive: zipfile.ZipFile, member: zipfile.ZipInfo, label: str) -> np.ndarray:
    fix = "Save an array of numbers."
    try:
        with archive.open(member) as file:
            if not (magic := file.read(npy.MAGIC_LEN)).startswith(npy.MAGIC_PREFIX):
                raise UserError(f"{label} is no array. {_FIX}")
            is_old = magic.endswith(b"\x01\x00")
            read_header = npy.read_array_header_1_0 if is_old else npy.read_array_header_2_0
            shape, is_fortran, dtype = read_header(file)
            if dtype.hasobject:
                raise UserError(f"{label} holds Python objects. {fix}")
            if dtype.kind not in "biuf":
                raise UserError(f"{label} has the type {dtype}. {fix}")
            # NumPy would allocate what the header claims, before it reads anything.
            claimed, data = math.prod(shape) * dtype.itemsize, file.read()
        if claimed != len(data):
            raise UserError(
                f"{label} is damaged: its header claims {claimed:,} bytes, and it holds "
                f"{len(data):,}. {_FIX}"
            )
        array = np.frombuffer(data, dtype).reshape(shape, order="F" if is_fortran else "C")
    except UserError:
        raise
    except (*_DAMAGE, OSError, SyntaxError, TypeError, tokenize.TokenError):
        raise UserError(f"{label} is damaged. {fix}") from None
    return np.array(array, dtype.newbyteorder("="))


def _one_or_all(arrays: list[np.ndarray]) -> Any:
    return arrays[0] if len(arrays) == 1 else tuple(arrays) or None
