"""Shares reading, scoring and writing among the ranks. Alone, it needs no Horovod."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from course.errors import UserError

T = TypeVar("T")
# Set by horovodrun, Open MPI, MPICH and srun. mpirun starts its daemons by srun, so srun is last.
_SIZE_VARIABLES = ("HOROVOD_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS")


def launched() -> int:
    """How many processes were started together with this one, itself included."""
    return next((int(os.environ[name]) for name in _SIZE_VARIABLES if name in os.environ), 1)


def team() -> Team:
    """Those processes. If there are several, call `hvd.init()` first."""
    if launched() == 1:
        return Team()
    import tf_mixed.horovod as hvd

    hvd.assert_all_joined()
    return Team(hvd)


class Team:
    """Horovod's ranks, or a single process. Rank 0 is the chief, which alone prints and writes."""

    def __init__(self, hvd: Any = None) -> None:
        self._hvd = hvd
        self.rank: int = hvd.rank() if hvd else 0
        self.size: int = hvd.size() if hvd else 1

    def say(self, text: str) -> None:
        if self.rank == 0:
            print(text, flush=True)

    def gather(self, items: list[T]) -> list[T]:
        """The lists of all ranks, joined."""
        by_rank = self._hvd.allgather_object(items) if self._hvd else [items]
        return [item for theirs in by_rank for item in theirs]

    def map(self, function: Callable[[Any], T], items: Sequence[Any]) -> list[T]:
        """Shares the calls among the ranks. Each gets all results in order, or the first error."""
        mine: list[tuple[int, Any]] = []
        for index in range(self.rank, len(items), self.size):
            try:
                mine.append((index, function(items[index])))
            except (UserError, OSError) as error:  # raised here, it would leave the others waiting
                mine.append((index, error))
                break
        results = [result for _, result in sorted(self.gather(mine), key=lambda pair: pair[0])]
        if failure := next((result for result in results if isinstance(result, Exception)), None):
            raise failure
        return results

    def on_chief(self, function: Callable[[], T]) -> T:
        """Calls `function` on the chief, and gives every rank its result or its error."""
        return self.map(lambda _: function(), [None])[0]

    def broadcast(self, variables: Sequence[Any]) -> None:
        """Gives every rank the chief's values."""
        if self._hvd:
            self._hvd.broadcast_variables(variables, 0)
