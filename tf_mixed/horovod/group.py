"""Horovod's ranks as the group that takes an optimizer's steps."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, final

import horovod.tensorflow as raw
import keras
import tensorflow as tf

from tf_mixed import finite, floats, xla
from tf_mixed.compat import keras_models, keras_optimizers
from tf_mixed.horovod.exchange import Exchange
from tf_mixed.optimizers import groups, update
from tf_mixed.optimizers.base import ScalingOptimizer, step_of
from tf_mixed.optimizers.gradients import Gradient, Gradients, map_present, without_factors
from tf_mixed.optimizers.groups import Finish, Group, LocalVariable, Reduced


@final
class HorovodGroup(Group):
    """Takes a step on every `passes`-th call. If `by_tape`, the gradients are exchanged already."""

    def __init__(
        self, exchange: Exchange, passes: int = 1, average: bool = False, by_tape: bool = False
    ) -> None:
        self.exchange, self.passes, self.by_tape = exchange, passes, by_tape
        self.accumulator = _Accumulator(passes, average) if passes > 1 else None
        self.index_in_model: int | None = None  # among the model's distributed optimizers
        self._name, self._was_traced = "", False

    @property
    def needs_split(self) -> bool:  # type: ignore[override]
        return bool(raw.is_initialized() and self.exchange.team.is_distributed)

    def _name_for(self, variables: Sequence[Any]) -> str:
        """The collectives' name. In a model, it still matches after one rank has loaded it anew."""
        if not self._name and self.index_in_model is not None:
            self._name = f"optimizer_{self.index_in_model}_of_{self.exchange.signature(variables)}"
        self._name = self._name or self.exchange.team.new_prefix("optimizer")
        return self._name

    def register_local_var(self, var: Any) -> None:
        """Has `var` trained by this rank's own gradient."""
        if self._was_traced and not self.exchange.are_local([var])[0]:
            raise ValueError(
                "`register_local_var` came after the step was traced, and would have no effect. "
                "Call it before the first step."
            )
        self.exchange.local_sources.append(var)

    def buckets(self, variables: Sequence[Any], gradients: Gradients) -> list[list[int]]:
        if self.accumulator is not None:
            return []
        found = self.exchange.buckets(map_present(Gradient.unscaled_tensor, gradients), variables)
        return [[i for i in run if (g := gradients[i]) and not g.is_sparse] for run in found]

    def check(self, inner: keras.Optimizer, variables: Sequence[Any]) -> None:
        if any(map(keras_optimizers.is_overwritten, variables)):
            raise ValueError(
                "tf_mixed.horovod does not support variables with `overwrite_with_gradient`, as in "
                "float8 training."
            )
        clips = any(member.global_clipnorm for member in keras_optimizers.members(inner))
        if clips and self.needs_split and len(set(self.exchange.are_local(variables))) > 1:
            raise ValueError(
                "With local variables, `global_clipnorm` would find another norm on each rank, "
                "and their shared weights would part. Use `clipnorm` or `clipvalue`."
            )

    def run_cross_replica(
        self, finish: Finish, variables: Sequence[Any], gradients: Gradients, observation: Any
    ) -> None:
        if tf.distribute.has_strategy():
            raise ValueError(
                "Horovod and `tf.distribute` would both reduce the gradients. Use one."
            )
        self._was_traced |= not tf.executing_eagerly()
        if self.accumulator is None:
            finish(gradients, observation)
            return
        is_full = self.accumulator.add(variables, gradients, observation)
        # Every rank counts alike, so all of them enter this branch together.
        drain = functools.partial(self.accumulator.drain, variables, gradients, observation)
        update.by_conditional(is_full, lambda: finish(*drain()))

    def value_of_first(self, value: Any) -> Any:
        return self.exchange.team.of_first(value, "value_of_first")

    def reduce(self, variables: Sequence[Any], gradients: Gradients, observation: Any) -> Reduced:
        if not self.exchange.team.is_distributed:
            return Reduced(gradients, observation)
        name = self._name_for(variables)
        if not self.by_tape:
            true = map_present(Gradient.unscaled_tensor, gradients)
            gradients = without_factors(self.exchange(true, variables, name))
        gradients, local_overflow = self._mark_local(variables, gradients)

        sent = (observation, local_overflow)
        received = self.exchange.team.maximum(groups.as_vector(sent), f"{name}_observation")
        observation, local_overflow = groups.from_vector(received, sent)
        return Reduced(gradients, observation, allowed=tf.equal(local_overflow, 0.0))

    def _mark_local(
        self, variables: Sequence[Any], gradients: Gradients
    ) -> tuple[Gradients, tf.Tensor]:
        """Marks local gradients, and returns 1 if one is not finite. Other ranks cannot see it."""
        are_local = self.exchange.are_local(variables)
        if self.by_tape and self.exchange.local() and not any(are_local):
            # The tape's local sources are not variables, so any may be local.
            are_local = [True] * len(variables)
        marked, verdicts = list(gradients), []
        for i, gradient in enumerate(gradients):
            if gradient and are_local[i]:
                marked[i] = gradient._replace(is_local=True)
                verdicts.append(gradient.is_finite_as(tf.as_dtype(variables[i].dtype)))
        return marked, tf.cast(~finite.conjunction(verdicts), tf.float32)


def group_of(optimizer: keras.Optimizer) -> HorovodGroup | None:
    group = step_of(optimizer).group if isinstance(optimizer, ScalingOptimizer) else None
    return group if isinstance(group, HorovodGroup) else None


def groups_of(model: keras.Model) -> list[HorovodGroup]:
    return list(filter(None, map(group_of, keras_models.optimizers_of(model))))


class _Accumulator:
    """Sums this rank's true gradients over some calls. After one bad call, all are skipped."""

    def __init__(self, passes: int, average: bool) -> None:
        self.passes, self.divisor = passes, passes if average else 1
        self.count = LocalVariable()
        self.sums: dict[int, LocalVariable] = {}
        self.observed: LocalVariable

    def add(self, variables: Sequence[Any], gradients: Gradients, observation: Any) -> tf.Tensor:
        """Returns whether the window is now full."""
        vector = groups.as_vector(observation)
        if not self.sums:
            self.observed = LocalVariable(*vector.shape)
        pairs = zip(gradients, variables, strict=True)
        dense = [
            (self._sum_of(variable), g._replace(tensor=tf.convert_to_tensor(g.tensor)))
            for g, variable in pairs
            if g is not None
        ]

        def accumulate() -> None:
            for total, gradient in dense:
                total.write(total.read() + gradient.unscaled_tensor())
            self.observed.assign_max(vector)
            self.count.write((self.count.read() + 1) % self.passes)

        xla.run_compiled_if_possible(accumulate)
        return tf.equal(self.count.read(), 0)

    def drain(self, variables: Sequence[Any], last: Gradients, like: Any) -> tuple[Gradients, Any]:
        """The sums for the variables that have a gradient in `last`, and an observation `like`."""
        pairs = zip(last, variables, strict=True)
        sums = [g and Gradient(self._sum_of(v).read_and_reset() / self.divisor) for g, v in pairs]
        return sums, groups.from_vector(self.observed.read_and_reset(), like)

    def discard(self) -> None:
        for variable in (self.count, self.observed, *self.sums.values()) if self.sums else ():
            variable.read_and_reset()

    def _sum_of(self, variable: Any) -> LocalVariable:
        key = id(floats.backend_value(variable))
        if key not in self.sums:
            dtype = tf.float64 if variable.dtype == "float64" else tf.float32
            self.sums[key] = LocalVariable(*variable.shape, dtype=dtype)
        return self.sums[key]
