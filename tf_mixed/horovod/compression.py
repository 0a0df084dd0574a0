"""Float16 compression.

Each rank packs its tensors into one float16 buffer with a row per rank. Row r of every buffer goes
to rank r, which averages the rows in float32 and shares the result. A ring allreduce moves as many
bytes but sums in float16, where a sum stops growing at 2048 times its terms.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import horovod.tensorflow as raw
import tensorflow as tf

from tf_mixed import devices, floats
from tf_mixed.horovod.team import Team

_LEVEL = 2.0**15


def peaks(tensors: Sequence[tf.Tensor]) -> tf.Tensor:
    """Each tensor's largest magnitude. NaN becomes infinity: Horovod's maximum may drop it."""
    values = tf.stack([floats.largest_magnitude(tensor) for tensor in tensors])
    return tf.where(tf.math.is_nan(values), math.inf, values)


def _factors(agreed_peaks: tf.Tensor) -> list[tf.Tensor]:
    wanted = tf.clip_by_value(_LEVEL / agreed_peaks, floats.SMALLEST_SCALE, floats.LARGEST_SCALE)
    return list(tf.unstack(floats.floor_to_power_of_two(wanted)))


def pack(
    tensors: Sequence[tf.Tensor], agreed_peaks: tf.Tensor, ranks: int | tf.Tensor
) -> tf.Tensor:
    parts = [
        tf.reshape(tf.cast(floats.times(tensor, factor), tf.float16), [-1])
        for tensor, factor in zip(tensors, _factors(agreed_peaks), strict=True)
    ]
    flat = tf.concat(parts, axis=0)
    return tf.reshape(tf.pad(flat, [[0, -tf.size(flat) % ranks]]), [ranks, -1])


def average(rows: tf.Tensor) -> tf.Tensor:
    return tf.cast(tf.reduce_mean(tf.cast(rows, tf.float32), axis=0), tf.float16)


def unpack(
    flat: tf.Tensor, agreed_peaks: tf.Tensor, like: Sequence[tf.Tensor], multiplier: Any
) -> list[tf.Tensor]:
    parts = tf.split(flat, [*(tf.size(tensor) for tensor in like), -1])
    multiplier = tf.cast(multiplier, tf.float32)
    return [
        tf.reshape(tf.cast(floats.times(part, 1 / factor) * multiplier, t.dtype), tf.shape(t))
        for part, factor, t in zip(parts, _factors(agreed_peaks), like, strict=False)
    ]


_function = functools.cache(functools.partial(tf.function, autograph=False))


def _run(function: Callable[..., Any], *arguments: Any) -> Any:
    return _function(function, jit_compile=devices.may_use_xla())(*arguments)


def allreduce(tensors: Sequence[tf.Tensor], op: int, name: str, team: Team) -> list[tf.Tensor]:
    if op not in (raw.Average, raw.Sum):
        raise ValueError("`Compression.fp16` works with `op=hvd.Average` or `op=hvd.Sum` only.")
    agreed, size = team.maximum(_run(peaks, tensors), f"{name}_peaks"), team.size_when_run()
    rows = team.run(raw.alltoall, f"{name}_scatter", _run(pack, tensors, agreed, size))
    flat = team.run(raw.allgather, f"{name}_gather", _run(average, rows))
    return list(_run(unpack, flat, agreed, tensors, size if op == raw.Sum else 1))
