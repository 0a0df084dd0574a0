"""The callback that holds the ranks' votes. Every `fit` of a distributed optimizer has one."""

from __future__ import annotations

import warnings
from typing import Any

import keras

from tf_mixed.compat import keras_layers
from tf_mixed.fit import hooks
from tf_mixed.horovod import layer_state
from tf_mixed.horovod.callbacks import resuming
from tf_mixed.horovod.group import groups_of
from tf_mixed.horovod.sharing import WeightChecker
from tf_mixed.horovod.team import Team
from tf_mixed.horovod.vote import Voter

CHECK_EVERY = 100


class LockstepCallback(hooks.HookedCallback):
    """Ends an epoch or the run on all ranks when one of them does, and compares their weights."""

    broadcasts = False
    _voter: Voter | None = None

    def __init__(self) -> None:
        super().__init__()
        self.root_rank = 0
        self.check_every: int | None = CHECK_EVERY
        self.team = self._voting = Team()
        self.local_variables: list[Any] = []

    def before_first_step(self, batch: Any) -> None:
        """Is called once in each `fit`. The batch is None if that ends without a step."""
        if self.check_every and (name := self._unlike_preprocessing()):
            warnings.warn(
                f"The ranks train different models: they differ {name}. {layer_state.ADVICE}",
                stacklevel=2,
            )

    def _local(self) -> list[Any]:
        own = (variable for group in groups_of(self.model) for variable in group.exchange.local())
        return [*self.local_variables, *own]

    def _unlike_preprocessing(self) -> str:
        return layer_state.unlike_preprocessing(self.model, self._voting, self._local())

    def _after_begin(self, callbacks: keras.callbacks.CallbackList) -> None:
        layer_state.match_norms(keras_layers.all_layers(self.model), self._voting)
        resuming.follow(self.model, self._voting, self.root_rank if self.broadcasts else None)
        resuming.leave_one_writer(callbacks, self._voting, bool(self._local()))

    def on_train_begin(self, logs: Any = None) -> None:
        model, self._voter = self.model, None
        # The optimizer's ranks vote. The broadcast may reach more ranks than those.
        teams = [group.exchange.team for group in groups_of(model)]
        team = next((t for t in teams if t.is_global), teams[0]) if teams else self.team
        if not (team.is_distributed or (self.broadcasts and self.team.is_distributed)):
            return
        self._voting = team
        resuming.agree_on_autocast(model, team)
        hooks.call_after_begin(self._after_begin)
        checker = WeightChecker(
            model, team, self.local_variables, self.check_every, self.root_rank, self.broadcasts
        )
        self._voter = Voter(model, team, checker, self.before_first_step)
        hooks.split_train_function(model)  # a tape may hold collectives that no optimizer knows of
        hooks.attach(model, self._voter)
        hooks.call_after_callbacks(self._voter.finish)

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        if self._voter:
            self._voter.begin_epoch(epoch)

    def on_test_begin(self, logs: Any = None) -> None:
        if self._voter:
            self._voter.end_epoch()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self.on_test_begin()

    def on_train_end(self, logs: Any = None) -> None:
        voter, self._voter = self._voter, None
        if voter:
            voter.leave_fit()
        hooks.detach_all(self.model)
