"""The variables that all ranks share: which they are, and how they are made and found equal."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import horovod.tensorflow as raw
import keras
import numpy as np
import tensorflow as tf

from tf_mixed import floats
from tf_mixed.autocasting.weights import storage
from tf_mixed.compat import keras_models, keras_optimizers
from tf_mixed.horovod import collectives
from tf_mixed.horovod.group import group_of
from tf_mixed.horovod.team import Team, is_elastic
from tf_mixed.optimizers.base import ScalingOptimizer, scale_history_of, step_of


def shared(
    variables: Sequence[Any], optimizers: Sequence[keras.Optimizer], local: Sequence[Any] = ()
) -> list[Any]:
    """`variables`, less the local ones and what the optimizers keep for those."""
    local = [*local, *(v for r in map(group_of, optimizers) if r for v in r.exchange.local())]
    slots = [slot for o in optimizers for variable in local for slot in slots_of(o, variable)]
    keys = {id(floats.backend_value(variable)) for variable in (*local, *slots)}
    return [variable for variable in variables if id(floats.backend_value(variable)) not in keys]


def state_of(optimizers: Sequence[keras.Optimizer], team: Team | None = None) -> list[Any]:
    """Their variables, with the scales' history of delayed scaling.

    With a `team` it is a collective, and an optimizer gets a history if it has one on any rank.
    """
    ours = [o for o in optimizers if isinstance(o, ScalingOptimizer)]
    own = [bool(step_of(optimizer).scale_history) for optimizer in ours]
    of_ranks = team.gather(own, "has_history").values() if team else [own]
    histories = [scale_history_of(o) for o, *has in zip(ours, *of_ranks, strict=False) if any(has)]
    delayed = [variable for history in histories for variable in history.values()]
    return [*(variable for o in optimizers for variable in o.variables), *delayed]


def copy_from(root: int, variables: Sequence[Any], team: Team) -> None:
    if not team.is_distributed:
        return
    # A rank may have loaded or moved weights, which have then left their 16 bits.
    for forms in team.gather(_forms(variables), "types").values():
        pairs = zip(variables, forms, strict=False)
        storage.promote(variable for variable, (_, dtype) in pairs if dtype == "float32")
    own = _forms(variables)
    of_root = raw.broadcast_object(own, root, "shapes", process_set=team.process_set)
    agree = team.gather(own == of_root, "same_shapes")
    if others := [rank for rank, is_same in agree.items() if not is_same]:
        raise ValueError(
            f"The ranks have different variables: those of ranks {others} are not those of rank "
            f"{root}. Build the same model and the same optimizer on every rank."
        )
    collectives.broadcast_variables(variables, root, team.process_set)


def _forms(variables: Sequence[Any]) -> list[tuple[tuple[int, ...], str]]:
    return [(tuple(variable.shape), tf.as_dtype(variable.dtype).name) for variable in variables]


@tf.function(autograph=False)
def _sums(variables: list[tf.Variable]) -> tf.Tensor:
    # Integer sums, which wrap around, are exact in any order and on any device. The bit patterns
    # are squared so that one weight's step up does not cancel another's step down.
    words = [tf.bitcast(v, tf.uint16 if v.dtype.size == 2 else tf.uint32) for v in variables]
    return tf.stack([tf.reduce_sum(tf.square(tf.cast(bits, tf.int64))) for bits in words])


def checksums(variables: Sequence[Any]) -> np.ndarray:
    values = [floats.backend_value(variable) for variable in variables]
    # Call a concrete function. Otherwise TensorFlow warns of retracing after a few models.
    return _sums.get_concrete_function(values)(values).numpy() if values else np.zeros(0, "int64")


def difference(variables: Sequence[Any], sums: np.ndarray, team: Team) -> str:
    """Says on every rank how the ranks' `checksums` differ, or nothing if they do not."""
    if not variables:
        return ""
    highest, minus_lowest = team.maximum(tf.constant(np.stack([sums, -sums])), "checksums").numpy()
    if not (differing := np.flatnonzero(highest != -minus_lowest)).size:
        return ""
    first = floats.name_of(variables[differing[0]])
    return f"{differing.size} of {len(variables)} variables differ, first '{first}'"


USUAL_CAUSES = (
    "Check that the optimizer went through `hvd.DistributedOptimizer` or `hvd.load_model`, and "
    "that no callback changes the weights or the learning rate on some ranks only."
)


def assert_in_sync(variables: Sequence[Any], process_set: Any = raw.global_process_set) -> None:
    """Raises a `RuntimeError` on every rank unless all hold the same values in `variables`.

    It is a collective, for eager code. It sends two checksums per variable.
    """
    team = Team(process_set)
    if team.is_distributed and (found := difference(variables, checksums(variables), team)):
        raise RuntimeError(f"The ranks no longer hold the same weights: {found}. {USUAL_CAUSES}")


@dataclass
class WeightChecker:
    """Checks during one `fit` that the ranks hold the same weights, and sees that they end so."""

    model: keras.Model
    team: Team
    local_variables: Sequence[Any]
    every: int | None  # the steps between checks. None turns them off, as does a failed one.
    root: int
    follows_broadcast: bool  # if so, a difference raises, and otherwise it only warns
    _sums: np.ndarray | None = None  # at the last check that passed

    def _shared(self, variables: Sequence[Any]) -> list[Any]:
        return shared(variables, keras_models.optimizers_of(self.model), self.local_variables)

    def check_if_due(self, steps: int) -> None:
        # Check after step 1 only if we broadcast. A user's own callback may not have done so yet.
        if (steps == 1 and self.follows_broadcast) or (self.every and steps % self.every == 0):
            self.check()

    def check(self) -> None:
        if not self.every:
            return
        variables = self._shared(self.model.trainable_variables)
        self._sums = checksums(variables)
        if not (found := difference(variables, self._sums, self.team)):
            return
        self.every = self._sums = None
        if self.follows_broadcast:
            raise RuntimeError(
                f"The ranks no longer hold the same weights: {found}. {self._likely_cause()}"
            )
        if not is_elastic():  # there, a `fit` that builds the model precedes the first `sync`
            warnings.warn(
                f"The ranks train different models: {found}. To start them alike, give every "
                f"rank `hvd.callbacks.BroadcastGlobalVariablesCallback(0)`. {self._likely_cause()}",
                stacklevel=2,
            )

    def _likely_cause(self) -> str:
        members = keras_optimizers.members_in(self.model)
        rates = self.team.gather([float(m.learning_rate) for m in members], "rates")
        (first, usual), *_ = rates.items()
        for rank, own in rates.items():
            if own != usual:
                return (
                    f"The learning rate is {_listed(usual)} on rank {first} and {_listed(own)} on "
                    f"rank {rank}. Give every rank the callbacks that change it, after "
                    "`hvd.callbacks.MetricAverageCallback()`, and the same `initial_epoch`."
                )
        return USUAL_CAUSES

    def make_equal(self) -> None:
        """Call it after all callbacks. They may have set the weights on some ranks only."""
        if self._sums is None:
            return
        variables = self._shared(self.model.trainable_variables)
        if not difference(variables, sums := checksums(variables), self.team):
            return
        changed = self.team.gather(not np.array_equal(sums, self._sums), "changed")
        source = next(rank for rank in (self.root, *changed) if changed.get(rank))
        copy_from(source, self._shared(self.model.weights), self.team)
        warnings.warn(
            "As `fit` ended, a callback left the ranks with different weights, so all have taken "
            f"those of rank {source}. To have `EarlyStopping` choose one epoch for all, give it to "
            "every rank, after `hvd.callbacks.MetricAverageCallback()`.",
            stacklevel=2,
        )


def _listed(rates: Sequence[float]) -> str:
    return ", ".join(f"{rate:g}" for rate in rates)


def slots_of(optimizer: keras.Optimizer, variable: Any) -> list[keras.Variable]:
    """The moments, averages and the like that `optimizer` keeps for one variable."""
    found = []
    for member in keras_optimizers.members(keras_optimizers.innermost(optimizer)):
        if (index := keras_optimizers.variable_index(member, variable)) is None:
            continue
        known = member._trainable_variables  # noqa: SLF001
        lists = (v for v in vars(member).values() if isinstance(v, list) and len(v) == len(known))
        others = [v for v in lists if v is not known and v is not member._variables]  # noqa: SLF001
        found += [v[index] for v in others if isinstance(v[index], keras.Variable)]
    return found
