"""The communication of float16 compression. `packing` has the arithmetic."""

from __future__ import annotations

from collections.abc import Sequence

import horovod.tensorflow as raw
import tensorflow as tf

from tf_mixed.horovod import packing
from tf_mixed.horovod.naming import named

_peaks, _pack, _average, _unpack = (
    tf.function(function, jit_compile=True, autograph=False)
    for function in (packing.peaks, packing.pack, packing.average, packing.unpack)
)


def allreduce(tensors: Sequence[tf.Tensor], op: int, name: str) -> list[tf.Tensor]:
    if op not in (raw.Average, raw.Sum):
        raise ValueError("`Compression.fp16` works with `op=hvd.Average` or `op=hvd.Sum` only.")
    with named(f"{name}_peaks") as naming:
        peaks = raw.allreduce(_peaks(tensors), op=raw.Max, **naming)
    with named(f"{name}_scatter") as naming:
        rows = raw.alltoall(_pack(tensors, peaks, raw.size()), **naming)
    with named(f"{name}_gather") as naming:
        flat = raw.allgather(_average(rows), **naming)
    return list(_unpack(flat, peaks, tensors, float(raw.size()) if op == raw.Sum else 1.0))
