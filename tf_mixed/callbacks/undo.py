"""Takes back what a skipped step did to batch-norm statistics and metrics."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from tf_mixed import finite, internals, step_hooks
from tf_mixed.optimizers import guard


def undoing_step(model: keras.Model, step: step_hooks.Step) -> step_hooks.Step:
    optimizers = step_hooks.scaling_optimizers_of(model, "OverflowGuard")
    # While Horovod gathers a window of steps, the verdict comes only at the window's end.
    windowed = any(getattr(optimizer._reduction, "passes", 1) > 1 for optimizer in optimizers)

    def count_skips() -> tf.Tensor:
        return tf.add_n([tf.identity(optimizer.skipped_steps.value) for optimizer in optimizers])

    def undoing(data: Any) -> Any:
        if tf.executing_eagerly() and not model.built:
            internals.build_symbolically(model, data)
        state = [*_statistics(model), *model.metrics_variables]
        old, skips = {id(v): tf.identity(v.value) for v in state}, count_skips()
        logs = step(data)
        undo = count_skips() > skips
        if windowed:
            undo |= finite.all_finite(old) & ~finite.all_finite(state)

        spoiled = model.get_metrics_result()
        # Metrics are created by the first step that uses them.
        metrics = [
            (v.value, old.get(id(v), tf.zeros(v.shape, v.dtype))) for v in model.metrics_variables
        ]
        _restore(undo, metrics)
        statistics = [v for v in _statistics(model) if id(v) in old]
        tf.distribute.get_replica_context().merge_call(
            _restore_mirrored, args=(undo, statistics, [old[id(v)] for v in statistics])
        )
        if not isinstance(logs, dict):
            return logs
        results = model.get_metrics_result()
        shared = {n: _if_from(logs[n], spoiled[n], results[n]) for n in logs if n in results}
        return {**logs, **shared}

    return undoing


def _if_from(log: Any, spoiled: Any, restored: Any) -> Any:
    """`restored` if the log is the metric's value. A custom step may log a value of its own."""
    log = tf.convert_to_tensor(log)
    if not log.dtype.is_floating or log.shape != tf.convert_to_tensor(restored).shape:
        return log
    spoiled, restored = tf.cast(spoiled, log.dtype), tf.cast(restored, log.dtype)
    return tf.where(tf.equal(log, spoiled) | tf.math.is_nan(spoiled), restored, log)


def _statistics(model: keras.Model) -> list[keras.Variable]:
    layers = [layer for layer in internals.all_layers(model) if layer.trainable]
    return [variable for layer in layers for variable in internals.own_statistics(layer)]


def _restore_mirrored(
    strategy: tf.distribute.Strategy, undo: Any, variables: Sequence[Any], values: Sequence[Any]
) -> None:
    # Across replicas, an assignment reaches every copy without an allreduce.
    undo, *values = (strategy.experimental_local_results(value)[0] for value in (undo, *values))
    _restore(undo, [(v.value, value) for v, value in zip(variables, values, strict=True)])


def _restore(undo: tf.Tensor, pairs: Sequence[tuple[tf.Variable, tf.Tensor]]) -> None:
    if internals.in_xla():
        for variable, value in pairs:
            variable.assign(tf.where(undo, value, variable))
    elif pairs:
        guard.by_conditional(undo, lambda: [variable.assign(value) for variable, value in pairs])
