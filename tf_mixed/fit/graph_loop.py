"""Takes `steps_per_execution` steps in one graph.

It is like Keras's own loop, which has no place for a rollback between its steps.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf


def over(program: Any) -> Callable[..., Any]:
    """`program` returns logs and a status. The loop ends early if that begins with a nonzero.

    It returns the number of steps, and the last one's results and batch.
    """

    def loop(first: Any, iterator: Any, count: tf.Tensor) -> Any:
        traceable = tf.function(program, autograph=False)
        step = traceable.get_concrete_function(spec := iterator.element_spec)
        results = step.structured_outputs

        def take(batch: Any) -> list[list[Any]]:
            return [_without_none(step(batch)), _without_none(batch)]

        def goes_on(done: tf.Tensor, taken: Any) -> tf.Tensor:
            return (done < count) & (results[1] is None or taken[0][-1][0] == 0)

        def body(done: tf.Tensor, taken: Any) -> Any:
            batch = iterator.get_next_as_optional()
            return tf.cond(
                batch.has_value(),
                lambda: (done + 1, take(batch.get_value())),
                lambda: (count, taken),
            )

        # The first batch knows more of its shape than the others, and so may its logs.
        specs = [list(map(tf.type_spec_from_value, _without_none(results)))]
        shapes = (tf.TensorSpec([], count.dtype), [*specs, _without_none(spec, like=first)])
        start = (tf.constant(1), take(first))
        done, taken = tf.while_loop(goes_on, body, start, shapes, parallel_iterations=1)
        return done, *map(_with_none, taken, (results, first))

    traced: Callable[..., Any] = tf.function(loop, autograph=False, reduce_retracing=True)
    return traced


def _without_none(structure: Any, like: Any = None) -> list[Any]:
    """Its leaves, less those that are None in it or in `like`. A loop can carry no None."""
    leaves = tf.nest.flatten(structure)
    others = leaves if like is None else tf.nest.flatten(like)
    return [leaf for leaf, other in zip(leaves, others, strict=True) if other is not None]


def _with_none(leaves: Sequence[Any], like: Any) -> Any:
    rest = iter(leaves)
    return tf.nest.map_structure(lambda x: x if x is None else next(rest), like)
