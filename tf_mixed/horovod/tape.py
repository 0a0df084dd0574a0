"""Gradient tapes that reduce over the ranks."""

from __future__ import annotations

from typing import Any

import horovod.tensorflow as raw
import tensorflow as tf

from tf_mixed.horovod.exchange import Exchange, local_weights
from tf_mixed.horovod.group import HorovodGroup
from tf_mixed.horovod.team import Team
from tf_mixed.optimizers.groups import LAST_TAPE_GROUP

Pairs = list[tuple[Any, Any]]


class DistributedGradientTape:
    """Wraps a `tf.GradientTape` so that `gradient` reduces over the ranks.

    The arguments are Horovod's. Whatever is not listed here is the wrapped tape's.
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
        self._tape = gradtape
        self._exchange = Exchange(
            *(device_dense, device_sparse, compression, sparse_as_dense, gradient_predivide_factor),
            *(op, num_groups, groups, Team(process_set), scale_local_gradients),
        )

    def __getattr__(self, name: str) -> Any:
        return getattr(self._tape, name)

    def __enter__(self) -> DistributedGradientTape:
        self._tape.__enter__()
        return self

    def __exit__(self, *exception: Any) -> None:
        self._tape.__exit__(*exception)

    def register_local_source(self, source: Any) -> None:
        """Leaves the gradient of a variable or a tensor out of the reduction."""
        self._exchange.local_sources.append(source)

    @tf.autograph.experimental.do_not_convert
    def gradient(
        self, target: Any, sources: Any, *args: Any, use_generic_names: bool = False, **kwargs: Any
    ) -> Any:
        """As the tape's own, reduced. Names never depend on the graph, whatever is asked."""
        LAST_TAPE_GROUP.set(HorovodGroup(self._exchange, by_tape=True))
        flat = tf.nest.flatten(sources)
        gradients = self._tape.gradient(target, sources, *args, **kwargs)
        name = f"tape_{self._exchange.signature(flat)}"
        reduced = self._exchange(tf.nest.flatten(gradients), flat, name)
        return tf.nest.pack_sequence_as(gradients, reduced)

    def get_local_and_global_gradients(
        self, target: Any, sources: Any, *args: Any, **kwargs: Any
    ) -> tuple[Pairs, Pairs]:
        """Two lists of (source, gradient): those local to this rank, and the reduced ones."""
        flat = tf.nest.flatten(sources)
        pairs = zip(flat, self.gradient(target, flat, *args, **kwargs), strict=True)
        local: Pairs = []
        shared: Pairs = []
        for pair, is_local in zip(pairs, self._exchange.are_local(flat), strict=True):
            (local if is_local else shared).append(pair)
        return local, shared


def PartialDistributedGradientTape(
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
    local_layers: Any = None,
    scale_local_gradients: bool = True,
) -> DistributedGradientTape:
    """A `DistributedGradientTape` that does not reduce the gradients of some layers.

    Args:
        local_layers: A layer or a list of them.
        scale_local_gradients: Whether their gradients are divided by the number of ranks.
    """
    local_weights(local_layers)  # raises unless they are layers
    tape = DistributedGradientTape(
        *(gradtape, device_dense, device_sparse, compression, sparse_as_dense, op),
        *(gradient_predivide_factor, num_groups, groups, process_set, scale_local_gradients),
    )
    tape._exchange.local_layers = local_layers  # noqa: SLF001
    return tape
