"""The replicas that take a step together. Nothing else in a step knows that there are several.

This file has the process alone and `tf.distribute`. Horovod's ranks are in `horovod/group.py`.
To add a group, implement `Group.reduce`, and assign it to `base.step_of(optimizer).group`.
Groups are not saved.
"""

from __future__ import annotations

import abc
import contextvars
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, final

import keras
import tensorflow as tf

from tf_mixed import floats
from tf_mixed.optimizers.gradients import Gradient, Gradients, map_present

Finish = Callable[[Gradients, Any], None]  # takes gradients and an observation


class Reduced(NamedTuple):
    gradients: Gradients
    observation: Any
    allowed: tf.Tensor | bool = True  # False has the step skipped


class Group(abc.ABC):
    needs_split = False  # whether its collectives must stay outside XLA
    has_plain_variables = True  # False if each has a copy per replica, which XLA cannot update
    passes = 1  # calls of `apply` that make one step

    def buckets(self, variables: Sequence[Any], gradients: Gradients) -> list[list[int]]:
        """The positions of dense gradients that are worth sending before the others exist."""
        return []

    def check(self, inner: keras.Optimizer, variables: Sequence[Any]) -> None:  # noqa: B027
        """Raises if the group cannot take this optimizer's steps."""

    def run_cross_replica(
        self, finish: Finish, variables: Sequence[Any], gradients: Gradients, observation: Any
    ) -> None:
        """Calls `finish(gradients, observation)` when and where the replicas can communicate."""
        finish(gradients, observation)

    def value_of_first(self, value: Any) -> Any:
        """A Python value as the first process has it. All of them must call it, in eager code."""
        return value

    @abc.abstractmethod
    def reduce(self, variables: Sequence[Any], gradients: Gradients, observation: Any) -> Reduced:
        """The same gradients and observation for every replica.

        Each gradient is None or a `Gradient`: reduce its `unscaled_tensor()`, and wrap the result
        in a new one. Observations take their maximum, with `as_vector` and `from_vector`.
        """


@final
class SingleReplica(Group):
    def reduce(self, variables: Sequence[Any], gradients: Gradients, observation: Any) -> Reduced:
        return Reduced(gradients, observation)


@final
class StrategyReplicas(Group):
    """Sums over the replicas of a `tf.distribute` strategy."""

    has_plain_variables = False

    def run_cross_replica(
        self, finish: Finish, variables: Sequence[Any], gradients: Gradients, observation: Any
    ) -> None:
        # Let one thread finish for all replicas: a replica cannot update weights in a conditional.
        true = map_present(Gradient.unscaled, gradients)
        tf.distribute.get_replica_context().merge_call(
            lambda _, *arguments: finish(*arguments), args=(true, observation)
        )

    def reduce(self, variables: Sequence[Any], gradients: Gradients, observation: Any) -> Reduced:
        strategy = tf.distribute.get_strategy()
        pairs = zip(gradients, variables, strict=True)
        present = [(g.tensor, floats.backend_value(v)) for g, v in pairs if g is not None]
        sums = iter(strategy.extended.batch_reduce_to("SUM", present))

        def next_sum(_: Gradient) -> Gradient:
            first = strategy.experimental_local_results(copies := next(sums))[0]
            # Keras recognises a sparse gradient by its type, which the copies hide.
            return Gradient(first, copies=None if isinstance(first, tf.IndexedSlices) else copies)

        tables = strategy.extended.call_for_each_replica(_in_own_row, args=(observation,))
        largest = tf.reduce_max(strategy.reduce("SUM", tables, axis=None), axis=0)
        like = strategy.experimental_local_results(observation)[0]
        return Reduced(map_present(next_sum, gradients), from_vector(largest, like))


def _in_own_row(observation: Any) -> tf.Tensor:
    """Strategies can only sum, so each replica fills its own row of a table."""
    context = tf.distribute.get_replica_context()
    replicas = tf.range(context.num_replicas_in_sync, dtype=tf.int64)[:, None]
    is_own_row = tf.equal(replicas, tf.cast(context.replica_id_in_sync_group, tf.int64))
    return tf.where(is_own_row, as_vector(observation), 0.0)


# `DistributedGradientTape.gradient` stores a new group here, because a tape does not know the
# optimizer. If this changes between `scale_loss` and `apply`, the optimizer adopts that group. The
# sum of scaled gradients is right only while all ranks keep the same scales.
LAST_TAPE_GROUP = contextvars.ContextVar[Group | None]("last_tape_group", default=None)


def current() -> Group:
    if not in_replica():
        raise ValueError(
            "`apply` was called in cross-replica context. Call it inside `strategy.run(...)`."
        )
    return StrategyReplicas() if tf.distribute.has_strategy() else SingleReplica()


def in_replica() -> bool:
    """False within a strategy's scope but outside its `run`. No `LocalVariable` is usable there."""
    return not tf.distribute.in_cross_replica_context()


def as_vector(observation: Any) -> tf.Tensor:
    """All the fields of an observation end to end, so that one collective carries them."""
    return tf.concat([tf.reshape(field, [-1]) for field in tf.nest.flatten(observation)], axis=0)


def from_vector(vector: tf.Tensor, like: Any) -> Any:
    shapes = [field.shape for field in tf.nest.flatten(like)]
    parts = tf.split(vector, [shape.num_elements() for shape in shapes])
    return tf.nest.pack_sequence_as(like, list(map(tf.reshape, parts, shapes)))


class LocalVariable:
    """A variable of which each replica has its own copy, zero at first. It is never saved.

    It carries what `scale_loss`, `unscale_gradients` and `apply` tell each other, since those may
    run in different functions, and any number of times per step.
    """

    def __init__(self, *shape: int, dtype: tf.DType = tf.float32) -> None:
        with tf.init_scope():
            self.variable = tf.Variable(
                tf.zeros(shape, dtype),
                trainable=False,
                synchronization=tf.VariableSynchronization.ON_READ,
                aggregation=tf.VariableAggregation.MEAN,
            )

    def read(self) -> tf.Tensor:
        return tf.convert_to_tensor(self.variable)

    def write(self, value: tf.Tensor) -> None:
        self.variable.assign(value)

    def assign_max(self, value: tf.Tensor) -> None:
        self.write(tf.maximum(self.read(), value))

    def read_and_reset(self) -> tf.Tensor:
        value = self.read()
        self.write(tf.zeros_like(value))
        return value
