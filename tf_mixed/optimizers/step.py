"""One training step, from the tape's gradients to the next scales."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import keras
import tensorflow as tf

from tf_mixed import devices, floats, xla
from tf_mixed.compat import tf_xla
from tf_mixed.fit import rollback, split
from tf_mixed.optimizers import groups
from tf_mixed.optimizers.gradients import (
    Gradient,
    Gradients,
    map_present,
    without_factors,
)
from tf_mixed.optimizers.groups import Group
from tf_mixed.optimizers.scaler import Scaler
from tf_mixed.optimizers.update import apply_if_finite


class Judge(Protocol):
    """Refuses a step for a cause that its gradients do not show, as delayed scaling does."""

    def observe(
        self, gradients: Sequence[Any], variables: Sequence[Any], is_alone: bool
    ) -> tuple[Sequence[Any], Any] | None:
        """The gradients to apply, and an observation as a scaler's. None if it has no part here.

        Unless this replica `is_alone`, all must give the same kind of answer.
        """

    def update(self, observation: Any) -> tf.Tensor:
        """Learns from what all replicas have observed, and returns whether the step counts."""


class Step:
    """What an optimizer does with gradients. `base.step_of` gives an optimizer's.

    Attributes:
        scaler: Fixed, dynamic or per-layer.
        group: Horovod's ranks, once the optimizer has joined them. If None, each call takes the
            replicas of the current `tf.distribute` strategy, or runs alone.
        judge: None, unless a feature has given it one.
        scale_history: The variables that are saved for delayed scaling, once there are any.
        keeps_inner_factor: Whether the inner optimizer's `loss_scale_factor` is on the loss too.
    """

    def __init__(self, scaler: Scaler) -> None:
        self.scaler = scaler
        self.group: Group | None = None
        self.judge: Judge | None = None
        self.scale_history: dict[str, keras.Variable] = {}
        self.keeps_inner_factor = False
        # Holds `LAST_TAPE_GROUP` as the step's first `scale_loss` found it.
        self._tape_before_loss: list[Group | None] = []

    def scale_loss(self, loss: tf.Tensor) -> tf.Tensor:
        self._tape_before_loss = self._tape_before_loss or [groups.LAST_TAPE_GROUP.get()]
        return self.scaler.scale_loss(loss)

    def take(
        self, inner: keras.Optimizer, raw: list[Any], variables: list[Any], are_scaled: bool
    ) -> None:
        """The part that each replica runs on its own. It goes on in `_finish`."""
        gradients = self.scaler.unscale(raw, variables) if are_scaled else without_factors(raw)
        gradients = [g and g.prepared_for(v) for g, v in zip(gradients, variables, strict=True)]
        group = self._choose_group()
        gradients, of_judge = self._show_to_judge(group, gradients, variables)
        observation = (self.scaler.take_observation(), of_judge)

        finish = functools.partial(self._finish, inner, group, variables)
        if group.needs_split and split.can_defer():
            true = map_present(Gradient.unscaled, gradients)
            buckets = [
                [true[i].tensor for i in bucket] for bucket in group.buckets(variables, true)
            ]
            rest = functools.partial(group.run_cross_replica, finish, variables)
            split.defer_until_after_xla(rest, true, observation, buckets=buckets)
        else:
            group.run_cross_replica(finish, variables, gradients, observation)

    def _finish(
        self,
        inner: keras.Optimizer,
        group: Group,
        variables: list[Any],
        gradients: Gradients,
        observation: Any,
    ) -> None:
        """The part that the replicas run together.

        It reduces first and checks after, so all of them skip the same steps. The scales move only
        by what all have observed, and so cannot drift apart.
        """
        group.check(inner, variables)
        gradients, observation, allowed = group.reduce(variables, gradients, observation)
        run = self._choose_caller(inner, group, variables, gradients)
        of_scaler, of_judge = observation
        if self.judge and of_judge:
            allowed &= run(self.judge.update, of_judge)
        allowed &= run(self.scaler.allows, of_scaler)
        with tf.name_scope(rollback.REFUSES_ITSELF):
            outcome = run(apply_if_finite, inner, gradients, variables, allowed)
        run(self.scaler.update, of_scaler, outcome)

    def _show_to_judge(
        self, group: Group, gradients: Gradients, variables: list[Any]
    ) -> tuple[Gradients, Any]:
        """Also the judge's observation, which is empty if there is none."""
        present = {i: gradient for i, gradient in enumerate(gradients) if gradient}
        given = [g.tensor for g in present.values()], [variables[i] for i in present]
        is_alone = isinstance(group, groups.SingleReplica)
        if not (found := self.judge and self.judge.observe(*given, is_alone)):
            return gradients, ()
        tensors, observation = found
        for (i, gradient), tensor in zip(present.items(), tensors, strict=True):
            gradients[i] = gradient._replace(tensor=tensor)
        return gradients, observation

    def _choose_group(self) -> Group:
        before, self._tape_before_loss = self._tape_before_loss, []
        if self.group is None and before and before != [tape := groups.LAST_TAPE_GROUP.get()]:
            self.group = tape  # a `DistributedGradientTape` has run since the loss was scaled
        return self.group or groups.current()

    def _choose_caller(
        self, inner: keras.Optimizer, group: Group, variables: Sequence[Any], gradients: Gradients
    ) -> Callable[..., Any]:
        """Returns `run(function, *arguments)`, which uses XLA where that helps a plain graph."""
        written = [*variables, *inner.variables, *self.scaler.variables.values()]
        places = {floats.backend_value(variable).device for variable in written}
        follows_collective = group.needs_split and devices.may_use_xla()
        calls_directly = (
            tf_xla.will_be_compiled()
            or tf.executing_eagerly()  # a debugger must be able to step into it
            or not group.has_plain_variables
            or len(places) > 1
            or any(g and g.is_sparse for g in gradients)  # XLA compiles again for each length
            or not (xla.is_worth_compiling(variables) or follows_collective)
        )
        if calls_directly:
            return lambda function, *arguments: function(*arguments)
        return functools.partial(xla.run_compiled_if_possible, device=places.pop())
