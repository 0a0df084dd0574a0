"""The seam at which replicas combine their gradients and observations."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import tensorflow as tf

from tf_mixed import floats, internals
from tf_mixed.optimizers.gradients import Gradient, map_present

Finish = Callable[[list[Gradient | None], tf.Tensor], None]


class Reduction(Protocol):
    def __call__(
        self,
        gradients: list[Gradient | None],
        variables: Sequence[Any],
        observation: tf.Tensor,
        finish: Finish,
    ) -> None:
        """Calls `finish` with the same gradients and observation on every replica.

        An observation is a float32 vector without NaNs, combined by its maximum.
        """


def over_strategy(
    gradients: list[Gradient | None],
    variables: Sequence[Any],
    observation: tf.Tensor,
    finish: Finish,
) -> None:
    """Sums over the replicas of the current `tf.distribute` strategy, if there is one."""
    context = tf.distribute.get_replica_context()
    if context is None:
        raise ValueError(
            "`apply` was called in cross-replica context. Call it inside `strategy.run(...)`."
        )
    if not tf.distribute.has_strategy():
        finish(gradients, observation)
        return

    # Strategies can only sum, so each replica fills its own row of a table.
    replicas = tf.range(context.num_replicas_in_sync, dtype=tf.int64)[:, None]
    is_own_row = tf.equal(replicas, tf.cast(context.replica_id_in_sync_group, tf.int64))
    table = tf.where(is_own_row, observation, 0.0)

    def across_replicas(strategy: tf.distribute.Strategy, local: list[Any], table: Any) -> None:
        pairs = [
            (g, floats.backend_value(v))
            for g, v in zip(local, variables, strict=True)
            if g is not None
        ]
        sums = iter(strategy.extended.batch_reduce_to("SUM", pairs))
        reduced = map_present(lambda _: Gradient(_usable(strategy, next(sums))), local)
        seen = tf.reduce_max(strategy.reduce("SUM", table, axis=None), axis=0)
        with internals.without_merge_calls(strategy):
            finish(reduced, seen)

    context.merge_call(across_replicas, args=(map_present(Gradient.true, gradients), table))


def _usable(strategy: tf.distribute.Strategy, mirrored: Any) -> Any:
    """Keras recognises a sparse gradient by its type, which a mirrored value hides."""
    first = strategy.experimental_local_results(mirrored)[0]
    return first if isinstance(first, tf.IndexedSlices) else mirrored
