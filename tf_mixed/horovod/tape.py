"""`DistributedGradientTape`."""

from __future__ import annotations

import zlib
from typing import Any

import horovod.tensorflow as raw
import tensorflow as tf

from tf_mixed.horovod import collectives
from tf_mixed.horovod.exchange import Exchange
from tf_mixed.horovod.reduction import OverRanks
from tf_mixed.optimizers import base


class DistributedGradientTape:
    """Wraps a `tf.GradientTape` so that `gradient` reduces over all ranks.

    The arguments are Horovod's. Everything but `gradient` is the wrapped tape's.
    """

    def __init__(
        self,
        gradtape: tf.GradientTape,
        device_dense: str = "",
        device_sparse: str = "",
        compression: Any = raw.Compression.none,
        sparse_as_dense: bool = False,
        op: int = raw.Average,
        gradient_predivide_factor: float = 1.0,
        num_groups: int = 0,
        groups: int | list[list[Any]] | None = None,
        process_set: Any = raw.global_process_set,
        scale_local_gradients: bool = True,
    ) -> None:
        collectives.require_all_ranks(process_set)
        self._tape = gradtape
        self._exchange = Exchange(
            *(device_dense, device_sparse, compression, sparse_as_dense),
            *(gradient_predivide_factor, op, num_groups, groups),
        )

    def __getattr__(self, name: str) -> Any:
        return getattr(self._tape, name)

    def __enter__(self) -> DistributedGradientTape:
        self._tape.__enter__()
        return self

    def __exit__(self, *exception: Any) -> None:
        self._tape.__exit__(*exception)

    @tf.autograph.experimental.do_not_convert
    def gradient(self, target: Any, sources: Any, *args: Any, **kwargs: Any) -> Any:
        # Scaled gradients can be averaged only while all ranks hold the same scale, so their
        # optimizers must share what they observe.
        for optimizer in base.AWAITING_GRADIENTS:
            if not isinstance(optimizer._reduction, OverRanks):
                optimizer._reduction = OverRanks(exchange=None)
        gradients = self._tape.gradient(target, sources, *args, **kwargs)
        flat = tf.nest.flatten(sources)
        signature = zlib.crc32(repr([tuple(source.shape)[1:] for source in flat]).encode())
        reduced = self._exchange(tf.nest.flatten(gradients), flat, f"tape_{signature}")
        return tf.nest.pack_sequence_as(gradients, reduced)
