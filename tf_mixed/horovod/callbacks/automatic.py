"""What every `fit` of a distributed optimizer gets without asking."""

from __future__ import annotations

import keras

from tf_mixed import sync_batch_norm
from tf_mixed.compat import keras_layers
from tf_mixed.fit import guards, hooks
from tf_mixed.horovod.callbacks.broadcast import BroadcastGlobalVariablesCallback
from tf_mixed.horovod.callbacks.lockstep import LockstepCallback
from tf_mixed.horovod.group import groups_of
from tf_mixed.horovod.team import Team, is_elastic


def _prepare_function(model: keras.Model, name: str) -> None:
    if name != guards.TRAIN:
        return
    for index, group in enumerate(groups_of(model)):
        group.index_in_model = index
    if _has_distributed_optimizer(model):
        sync_batch_norm.join_over(_only_team(model), keras_layers.all_layers(model))
        hooks.split_train_function(model)
        hooks.runner_of(model).missing_vote_warning = (
            "tf_mixed could not attach to this training loop, which is not `keras.Model.fit`. So "
            "the ranks will hang if one runs out of data or stops early. Call `super().fit`, or "
            "give every rank `hvd.callbacks.BroadcastGlobalVariablesCallback(0)`."
        )


def _add_to_fit(model: keras.Model, callbacks: keras.callbacks.CallbackList) -> None:
    if not _has_distributed_optimizer(model) or hooks.holds(callbacks, LockstepCallback):
        return
    callback = LockstepCallback()
    # An elastic state has its own broadcast, and optimizers of unlike ranks may have no one root.
    if (team := _only_team(model)) and not is_elastic():
        # Horovod's own callback comes after the first step, and must find its root's weights.
        roots = (getattr(other, "root_rank", None) for other in callbacks.callbacks)
        root = next((root for root in roots if root in team.ranks), team.ranks[0])
        if team.is_distributed:
            callback = BroadcastGlobalVariablesCallback(root, process_set=team.process_set)
    callbacks.callbacks.insert(0, callback)
    callback.set_model(model)


def _only_team(model: keras.Model) -> Team | None:
    first, *others = (group.exchange.team for group in groups_of(model))
    return first if all(team == first for team in others) else None


def _has_distributed_optimizer(model: keras.Model) -> bool:
    """A tape's group does not count. A rank that has not taken a step yet would lack it."""
    return any(group.needs_split and not group.by_tape for group in groups_of(model))


EXTENSION = hooks.Extension(_prepare_function, _add_to_fit)
