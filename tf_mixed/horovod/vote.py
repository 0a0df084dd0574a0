"""Keeps the ranks in lockstep during a `fit`, so that none waits for one that has stopped.

Each rank votes before each step, once when its epoch ends, and once when its `fit` ends. The
highest vote wins, so any vote but `_STEP` ends the epoch or the run on all ranks.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf

from tf_mixed.fit import hooks
from tf_mixed.fit.runner import Client
from tf_mixed.horovod.sharing import WeightChecker
from tf_mixed.horovod.team import Team

_STEP, _END_EPOCH, _STOP_TRAINING, _LEAVE_FIT = range(4)


class Voter(Client):
    """One rank's votes in one `fit`. It lets the runner have a batch only if all ranks have one.

    All ranks then call `checker` and `before_first_step` together, so those may hold collectives.
    """

    def __init__(
        self,
        model: keras.Model,
        team: Team,
        checker: WeightChecker,
        before_first_step: Callable[[Any], None],
    ) -> None:
        super().__init__(
            next_batch=self._next_batch,
            after_steps=self._count,
            gather=lambda value: list(team.gather(value, "of_client").values()),
            trained_nothing=lambda: self._steps == self._steps_before_epoch,
        )
        self._model, self._team, self._checker = model, team, checker
        self._before_first_step = before_first_step
        self._steps = self._steps_before_epoch = self._epoch = 0
        self._in_epoch = self._has_voted = False
        self.some_rank_has_exited = (
            False  # whether a rank's `fit` has ended, so that it votes no more
        )

    def begin_epoch(self, epoch: int) -> None:
        self._in_epoch, self._epoch, self._steps_before_epoch = True, epoch, self._steps

    def _next_batch(self, iterator: Iterator[Any]) -> Any:
        if not self._in_epoch:
            return None
        if (batch := next(iterator, None)) is not None:
            self._vote(_STEP)
        # The end of `fit`'s data ends the epoch. The end of `train_on_batch`'s one batch does not.
        elif isinstance(iterator, tf.data.Iterator):
            self.end_epoch()
        if batch is not None and self._in_epoch and self._steps == 0:
            self._before_first_step(batch)
        return batch if self._in_epoch else None

    def _count(self, steps: int, batch: Any) -> None:
        self._steps += steps
        self._checker.check_if_due(self._steps)

    def finish(self) -> None:
        """Call it after all callbacks have ended."""
        if self._steps == 0:
            self._before_first_step(None)
        self._checker.make_equal()

    def end_epoch(self) -> None:
        if self._in_epoch:
            self._vote(_STOP_TRAINING if self._model.stop_training else _END_EPOCH)

    def leave_fit(self) -> None:
        if not self.some_rank_has_exited:
            self._vote(_LEAVE_FIT)

    def _vote(self, sent: int) -> None:
        if self._has_voted:
            with tf.device("CPU:0"):
                received = int(self._team.maximum(tf.constant([sent]), "vote").numpy()[0])
        else:
            self._has_voted, received = True, self._first_vote(sent)
        if received == _STEP:
            return
        self._in_epoch, self.some_rank_has_exited = False, received == _LEAVE_FIT
        if received != _END_EPOCH:
            self._model.stop_training = True
        elif sent == _STEP:
            warnings.warn(
                "Another rank ran out of data, so this epoch ends early here and the rest of "
                "this rank's shard is unused. Give all ranks the same number of batches.",
                stacklevel=2,
            )
        if self._steps and not self.some_rank_has_exited:
            self._checker.check()

    def _first_vote(self, sent: int) -> int:
        """This one gathers each rank's vote and epoch, to name the ranks that start wrongly."""
        votes = self._team.gather((sent, self._epoch), "first_vote")
        ready = {rank: epoch for rank, (vote, epoch) in votes.items() if vote == _STEP}
        if ready and (empty := [rank for rank in votes if votes[rank][0] == _END_EPOCH]):
            raise ValueError(
                f"There is no batch to train on for ranks {empty}, so no rank can take a step. "
                "Give each rank a share of the data, with at least one whole batch."
            )
        epochs = ", ".join(f"{epoch} on rank {rank}" for rank, epoch in ready.items())
        advice = (
            "Pass every rank the same `initial_epoch`, such as `hvd.broadcast_object(epoch, 0)`."
        )
        if ready and (done := [rank for rank in votes if votes[rank][0] == _LEAVE_FIT]):
            warnings.warn(
                f"Ranks {done} have no epoch left, so no rank trains. {advice}", stacklevel=2
            )
        elif len(set(ready.values())) > 1:
            if next(iter(ready.values())) < max(ready.values()):
                raise ValueError(f"The first epoch is {epochs}. {advice}")
            warnings.warn(
                f"The first epoch is {epochs}, and all will stop with the first rank. {advice}",
                stacklevel=2,
            )
        return max(vote for vote, _ in votes.values())


def end_epoch_on_all_ranks(model: keras.Model) -> bool:
    """Call it before a collective at an epoch's end. It is False if a rank will not take part."""
    for client in hooks.clients_of(model):
        if isinstance(client, Voter):
            client.end_epoch()  # otherwise ranks with more data would be waiting in a vote
            return not client.some_rank_has_exited
    return True
