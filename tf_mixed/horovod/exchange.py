"""How the ranks exchange gradients, for the optimizer and for the tape."""

from __future__ import annotations

import itertools
import math
import warnings
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import horovod.tensorflow as raw
import keras
import numpy as np
import tensorflow as tf

from tf_mixed import devices, floats, settings
from tf_mixed.horovod import collectives
from tf_mixed.horovod import compression as float16
from tf_mixed.horovod.team import Team
from tf_mixed.optimizers.gradients import values_of, with_values

# Only the last bucket's allreduce cannot overlap the backward pass, so more buckets hide more of
# the traffic. But each takes a compiled program.
MOST_BUCKETS = 6
LEAST_BUCKET_ENTRIES = 2**18


def local_weights(local_layers: Any) -> list[keras.Variable]:
    layers = [] if local_layers is None else tf.nest.flatten(local_layers)
    if not all(isinstance(layer, keras.Layer) for layer in layers):
        raise ValueError(
            "`local_layers` must be a Keras layer or a list of them. "
            f"Received: local_layers={local_layers!r}"
        )
    return [variable for layer in layers for variable in layer.trainable_weights]


@dataclass
class Exchange:
    """The fields are Horovod's arguments, and what was registered as local to this rank."""

    device_dense: str
    device_sparse: str
    compression: Any
    sparse_as_dense: bool
    gradient_predivide_factor: float
    op: int
    num_groups: int
    groups: int | list[list[Any]] | None
    team: Team
    scale_local_gradients: bool
    local_sources: list[Any] = field(default_factory=list)
    local_layers: Any = None  # they may not have their weights yet

    def __post_init__(self) -> None:
        if self.op not in (raw.Average, raw.Sum, raw.Adasum):
            raise ValueError(
                f"`op` must be `hvd.Average`, `hvd.Sum` or `hvd.Adasum`. Received: op={self.op!r}"
            )
        collectives.check_op(self.op, self.compression, self.team)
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

    def local(self) -> list[Any]:
        return [*self.local_sources, *local_weights(self.local_layers)]

    def are_local(self, sources: Sequence[Any]) -> list[bool]:
        keys = {id(floats.backend_value(source)) for source in self.local()}
        return [id(floats.backend_value(source)) in keys for source in sources]

    def signature(self, sources: Sequence[Any]) -> int:
        """A hash of the shared sources' shapes, without axis 0: that may be a batch size."""
        pairs = zip(sources, self.are_local(sources), strict=True)
        shapes = [tuple(source.shape)[1:] for source, is_local in pairs if not is_local]
        return zlib.crc32(repr(shapes).encode())

    def buckets(self, gradients: Sequence[Any], sources: Sequence[Any]) -> list[list[int]]:
        """The positions of the gradients that are summed, in runs of about equal size.

        They depend on the sources alone, so that ranks agree whatever they have traced.
        """
        gathers = not self.sparse_as_dense and self.op != raw.Adasum
        dense = [
            i
            for i, (g, is_local) in enumerate(zip(gradients, self.are_local(sources), strict=True))
            if not (g is None or is_local or (gathers and isinstance(g, tf.IndexedSlices)))
        ]
        is_variable = [isinstance(sources[i], keras.Variable | tf.Variable) for i in dense]
        sizes = np.array(
            [
                math.prod(sources[i].shape) if v else 1
                for i, v in zip(dense, is_variable, strict=True)
            ]
        )
        total = max(sizes.sum(), 1)
        count = min(MOST_BUCKETS, max(1, total // LEAST_BUCKET_ENTRIES))
        count = self.groups if isinstance(self.groups, int) else count
        numbers = dict(zip(dense, (sizes.cumsum() - sizes / 2) * count // total, strict=True))
        return [list(run) for _, run in itertools.groupby(dense, numbers.get)]

    def __call__(self, gradients: Sequence[Any], sources: Sequence[Any], name: str) -> list[Any]:
        results = list(gradients)
        if not self.team.is_distributed:
            return results
        collectives.check_op(self.op, self.compression, self.team)
        buckets = self.buckets(gradients, sources)
        summed = set(itertools.chain(*buckets))
        for i, is_local in enumerate(self.are_local(sources)):
            if gradients[i] is None or i in summed:
                continue
            if not is_local:
                results[i] = self._gather(gradients[i], f"{name}_{i}")
            elif self.scale_local_gradients:
                results[i] = with_values(gradients[i], self._share(values_of(gradients[i])))
        for group in self._groups(buckets, sources):
            tensors = [tf.convert_to_tensor(gradients[i]) for i in group]
            with devices.on(self.device_dense):
                sums = self._reduce([floats.widened(t) for t in tensors], f"{name}_{group[0]}")
            for i, tensor, reduced in zip(group, tensors, sums, strict=True):
                results[i] = tf.ensure_shape(tf.cast(reduced, tensor.dtype), sources[i].shape)
        return results

    def _groups(self, buckets: list[list[int]], sources: Sequence[Any]) -> list[list[int]]:
        """The positions of the gradients in each allreduce. Horovod may fuse single ones itself."""
        alone = {id(floats.backend_value(sources[i])): i for bucket in buckets for i in bucket}
        if isinstance(self.groups, list) and self.op != raw.Adasum:
            keys = [[id(floats.backend_value(v)) for v in group] for group in self.groups]
            groups = [[alone.pop(key) for key in group if key in alone] for group in keys]
            return [*filter(None, groups), *([i] for i in alone.values())]
        if self.op != raw.Adasum and (self.groups or self.compression is raw.Compression.fp16):
            return buckets
        return [[i] for bucket in buckets for i in bucket]

    def _reduce(self, tensors: list[tf.Tensor], name: str) -> list[tf.Tensor]:
        if self.compression is raw.Compression.fp16:
            return float16.allreduce(tensors, self.op, name, self.team)  # it needs no predivision
        options = {
            "op": self.op,
            "compression": self.compression,
            "prescale_factor": 1 / self.gradient_predivide_factor,
            "postscale_factor": self.gradient_predivide_factor,
        }
        if len(tensors) == 1:
            return [self.team.run(raw.allreduce, name, tensors[0], **options)]
        return list(self.team.run(raw.grouped_allreduce, name, tensors, **options))

    def _gather(self, gradient: tf.IndexedSlices, name: str) -> tf.IndexedSlices:
        with devices.on(self.device_sparse):
            values = self.team.run(raw.allgather, f"{name}_values", floats.widened(gradient.values))
            indices = self.team.run(raw.allgather, f"{name}_indices", gradient.indices)
        values = self._share(values) if self.op == raw.Average else values
        return tf.IndexedSlices(tf.cast(values, gradient.dtype), indices, gradient.dense_shape)

    def _share(self, values: tf.Tensor) -> tf.Tensor:
        return values / tf.cast(self.team.size_when_run(), values.dtype)
