"""Reduces a list of gradients, as Horovod's arguments ask."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import horovod.tensorflow as raw
import numpy as np
import tensorflow as tf

from tf_mixed import floats, settings
from tf_mixed.horovod import compression as float16
from tf_mixed.horovod.naming import named


@dataclass
class Exchange:
    device_dense: str
    device_sparse: str
    compression: Any
    sparse_as_dense: bool
    gradient_predivide_factor: float
    op: int
    num_groups: int
    groups: int | list[list[Any]] | None

    def __post_init__(self) -> None:
        if self.op not in (raw.Average, raw.Sum):
            raise ValueError(f"`op` must be `hvd.Average` or `hvd.Sum`. Received: op={self.op!r}")
        settings.real("gradient_predivide_factor", self.gradient_predivide_factor, above=0)
        if self.gradient_predivide_factor != 1 and self.op != raw.Average:
            raise ValueError("`gradient_predivide_factor` needs `op=hvd.Average`.")
        if not hasattr(self.compression, "decompress"):
            raise TypeError(
                "`compression` must be `hvd.Compression.none` or `hvd.Compression.fp16`. "
                f"Received: compression={self.compression!r}"
            )
        if self.num_groups:
            warnings.warn("`num_groups` is now `groups`.", DeprecationWarning, stacklevel=4)
            self.groups = self.groups or self.num_groups
        if self.groups is not None and not isinstance(self.groups, list):
            self.groups = settings.count("groups", self.groups)

    def __call__(self, gradients: Sequence[Any], sources: Sequence[Any], name: str) -> list[Any]:
        results, dense = list(gradients), []
        if raw.size() == 1:
            return results
        for i, gradient in enumerate(gradients):
            if isinstance(gradient, tf.IndexedSlices) and not self.sparse_as_dense:
                results[i] = self._gather(gradient, f"{name}_{i}")
            elif gradient is not None:
                dense.append(i)
        for group in self._groups(dense, sources):
            tensors = [tf.convert_to_tensor(gradients[i]) for i in group]
            with tf.device(self.device_dense or tf.DeviceSpec()):
                sums = self._reduce([floats.widened(t) for t in tensors], f"{name}_{group[0]}")
            for i, tensor, reduced in zip(group, tensors, sums, strict=True):
                results[i] = tf.ensure_shape(tf.cast(reduced, tensor.dtype), tensor.shape)
        return results

    def _groups(self, dense: list[int], sources: Sequence[Any]) -> list[list[int]]:
        if isinstance(self.groups, list):
            position = {id(floats.backend_value(sources[i])): i for i in dense}
            keys = [[id(floats.backend_value(v)) for v in group] for group in self.groups]
            groups = [[position.pop(key) for key in group if key in position] for group in keys]
            groups += [[i] for i in position.values()]
        elif self.groups or self.compression is raw.Compression.fp16:
            groups = [part.tolist() for part in np.array_split(dense, self.groups or 1)]
        else:
            groups = [[i] for i in dense]  # each can leave while later ones are being computed
        return [group for group in groups if group]

    def _reduce(self, tensors: list[tf.Tensor], name: str) -> list[tf.Tensor]:
        if self.compression is raw.Compression.fp16:
            return float16.allreduce(tensors, self.op, name)  # it needs no predivision
        options = {
            "op": self.op,
            "compression": self.compression,
            "prescale_factor": 1 / self.gradient_predivide_factor,
            "postscale_factor": self.gradient_predivide_factor,
        }
        with named(name) as naming:
            if len(tensors) == 1:
                return [raw.allreduce(tensors[0], **options, **naming)]
            return list(raw.grouped_allreduce(tensors, **options, **naming))

    def _gather(self, gradient: tf.IndexedSlices, name: str) -> tf.IndexedSlices:
        with tf.device(self.device_sparse or tf.DeviceSpec()):
            with named(f"{name}_values") as naming:
                values = raw.allgather(floats.widened(gradient.values), **naming)
            with named(f"{name}_indices") as naming:
                indices = raw.allgather(gradient.indices, **naming)
        values /= raw.size() if self.op == raw.Average else 1
        return tf.IndexedSlices(tf.cast(values, gradient.dtype), indices, gradient.dense_shape)
