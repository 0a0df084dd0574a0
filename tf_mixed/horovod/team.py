"""The ranks that a collective spans, and the names by which they match their collectives.

Horovod's own names come from the graph, so ranks hang when their graphs differ, as they do once
one of them has traced again for a smaller batch.
"""

from __future__ import annotations

import contextlib
import itertools
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import horovod.tensorflow as raw
import tensorflow as tf

from tf_mixed.compat import tf_graphs
from tf_mixed.fit import split

_USERS = itertools.count()


def is_elastic() -> bool:
    return os.environ.get("HOROVOD_ELASTIC", "0") != "0"


@dataclass(frozen=True)
class Team:
    """A communicator: a process set, as seen from this rank. A rank outside it is a team of one."""

    process_set: Any = raw.global_process_set

    def __post_init__(self) -> None:
        if not isinstance(self.process_set, raw.ProcessSet):
            raise ValueError(
                "`process_set` must be a `hvd.ProcessSet`. "
                f"Received: process_set={self.process_set!r}"
            )

    @property
    def is_global(self) -> bool:
        return bool(self.process_set.process_set_id == 0)

    @property
    def ranks(self) -> list[int]:
        """The members' ranks in the whole job."""
        if self.is_global:
            return list(range(raw.size()))
        self.require_registered()
        return list(self.process_set.ranks) if self.process_set.included() else [raw.rank()]

    @property
    def is_distributed(self) -> bool:
        """Whether it has other ranks, or may get some later, as in an elastic job."""
        return len(self.ranks) > 1 or (self.is_global and is_elastic())

    @property
    def rank(self) -> int:
        return int(raw.rank())

    @property
    def is_first(self) -> bool:
        return bool(raw.rank() == self.ranks[0])

    @staticmethod
    def new_prefix(kind: str) -> str:
        """Call it at an object's first use: ranks may create objects in different orders."""
        return f"{kind}_{next(_USERS)}"

    def require_registered(self) -> None:
        if self.process_set.process_set_id is None:
            raise ValueError(
                f"The `process_set` of ranks {self.process_set.ranks} is not registered. Pass it "
                "to `hvd.init(process_sets=[...])` or to `hvd.add_process_set`, on every rank."
            )

    def size_when_run(self) -> int | tf.Tensor:
        return raw.size_op() if self.is_global and is_elastic() else len(self.ranks)

    def run(self, collective: Callable[..., Any], name: str, *args: Any, **kwargs: Any) -> Any:
        """Calls one of Horovod's functions. In one graph, repeats of a name are numbered."""
        graph = tf_graphs.current_graph()
        if split.forbids_collectives():
            raise ValueError(
                "Horovod's collectives cannot be compiled by XLA. Pass `jit_compile=False`. With "
                "`fit`, you can instead leave all collectives to `hvd.DistributedOptimizer`, which "
                "moves them out of the compiled step."
            )
        # By this prefix, elastic training tells a lost rank from other errors.
        naming = {"name": f"Horovod_{name}", "ignore_name_scope": True}
        with contextlib.nullcontext() if graph is None else graph.name_scope(None):
            return collective(*args, **kwargs, **naming, process_set=self.process_set)

    def maximum(self, tensor: tf.Tensor, name: str) -> tf.Tensor:
        return self.run(raw.allreduce, name, tensor, op=raw.Max) if self.is_distributed else tensor

    def gather(self, value: Any, name: str) -> dict[int, Any]:
        """Each rank's Python object."""
        if not self.is_distributed:
            return {raw.rank(): value}
        values = raw.allgather_object(value, name=name, process_set=self.process_set)
        return dict(zip(self.ranks, values, strict=True))

    def of_first(self, value: Any, name: str) -> Any:
        """The first rank's Python object."""
        return next(iter(self.gather(value, name).values()))

    def differentiable_sum(self, prefix: str) -> Callable[[tf.Tensor], tf.Tensor]:
        """A sum over ranks whose backward pass has a stable name too."""

        def total(tensor: tf.Tensor, direction: str) -> tf.Tensor:
            return self.run(raw.allreduce, f"{prefix}_{direction}", tensor, op=raw.Sum)

        @tf.custom_gradient
        def summed(tensor: tf.Tensor) -> tuple[tf.Tensor, Callable[[tf.Tensor], tf.Tensor]]:
            return total(tensor, "forward"), lambda upstream: total(upstream, "backward")

        return summed
