"""Restores what a step wrote that did not count. The optimizer has left the weights alone already.

After a *skipped* step, that is the model's state, such as batch-norm statistics, and on request its
metrics. Seeds and scales move on, so that the next step does not fail in the same way. After a
*refused* step, which is to be taken again, it is every variable.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from tf_mixed import finite, floats, xla
from tf_mixed.compat import keras_layers, keras_models, keras_optimizers
from tf_mixed.graph import effects

StepFunction = Callable[[Any], Any]  # from a batch to its logs
# The name scope of ops that write nothing in a refused step, and so need no snapshot.
REFUSES_ITSELF = "tf_mixed_update"


class Skips(NamedTuple):
    """How to tell that a step was skipped."""

    counters: Sequence[keras.Variable]  # one of them rises
    # With Horovod's `backward_passes_per_step`, a counter rises only at the end of a window.
    accumulates_gradients: bool = False
    restores_metrics: bool = False  # otherwise the logs show that a loss was not finite


class Snapshot:
    """The present values of some variables. Taking it copies nothing until they are written."""

    def __init__(self, variables: Sequence[tf.Variable]) -> None:
        self.values = {id(variable): tf.identity(variable) for variable in variables}

    def restore_if(self, condition: tf.Tensor, variables: Sequence[tf.Variable]) -> None:
        """A variable that was created after the snapshot becomes zero."""
        pairs = [
            (v, self.values[id(v)] if id(v) in self.values else tf.zeros_like(v)) for v in variables
        ]

        # Select rather than branch: a conditional would make the host wait for the device.
        def select() -> None:
            for variable, value in pairs:
                variable.assign(_either(condition, value, tf.identity(variable)))

        is_on_one_device = len({variable.device for variable in variables}) == 1
        if tf.executing_eagerly():
            for variable, value in pairs if condition else ():
                variable.assign(value)
        elif is_on_one_device and xla.is_worth_compiling(variables):
            xla.run_compiled_if_possible(select)
        else:
            select()


def _either(condition: tf.Tensor, first: tf.Tensor, second: tf.Tensor) -> tf.Tensor:
    if first.shape.is_fully_defined():
        return tf.where(condition, first, second)
    return tf.cond(condition, lambda: first, lambda: second)  # their shapes may differ


def around(step: StepFunction, model: keras.Model, skips: Skips) -> StepFunction:
    """`step` with a rollback."""

    def rolled_back(batch: Any) -> Any:
        run = _with_variables_created(step, model, batch)
        state = _written_state(model, run)
        if not (state or skips.restores_metrics):
            return run()
        snapshot = Snapshot([*state, *_metrics(model, skips)])
        skipped_before = _total(model, skips.counters)
        logs = run()
        is_skipped = _total(model, skips.counters) > skipped_before

        variables = [*state, *_metrics(model, skips)]  # an eager step may have made more metrics
        if skips.accumulates_gradients:  # no skip is counted yet, so go by the state itself
            is_skipped |= finite.all_finite(snapshot.values) & ~finite.all_finite(variables)
        edits_logs = skips.restores_metrics and isinstance(logs, dict)
        unrestored = model.get_metrics_result() if edits_logs else {}
        snapshot.restore_if(is_skipped, variables)
        if not edits_logs:
            return logs
        restored = model.get_metrics_result()
        names = [name for name in logs if name in restored]
        return logs | {n: _restored_log(logs[n], unrestored[n], restored[n]) for n in names}

    return rolled_back


def trace(step: StepFunction, batch: Any) -> Any:
    """The step on a batch of the current graph, as a concrete function that has not been called."""
    return tf.function(lambda: step(batch), autograph=False).get_concrete_function()


def undone_if(was_refused: Callable[[], tf.Tensor], traced: Any, verdict: tf.Variable) -> Any:
    """Calls `traced`, and if that was refused, restores every variable but its `verdict`."""
    copies = tf.distribute.get_strategy().experimental_local_results(verdict)
    spared = {id(copy.handle) for copy in copies}
    written = effects.written_variables(traced.graph, REFUSES_ITSELF)
    saved = [
        (handle, tf.raw_ops.ReadVariableOp(resource=handle, dtype=dtype))
        for handle, dtype in written
        if id(handle) not in spared
    ]
    logs = traced()

    def restore() -> None:
        for handle, value in saved:
            tf.raw_ops.AssignVariableOp(resource=handle, value=value)

    # The host must read the verdict anyway, so a branch costs nothing, and spares a sound step.
    if saved:
        tf.cond(was_refused(), restore, lambda: None)
    return logs


def _with_variables_created(
    step: StepFunction, model: keras.Model, batch: Any
) -> Callable[[], Any]:
    """The step on `batch`. The first one creates variables, which the snapshot must include."""
    if not tf.executing_eagerly():
        traced: Callable[[], Any] = trace(step, batch)
        return traced
    if not model.built:
        local = model.distribute_strategy.experimental_local_results(batch)[0]
        # A dataset carries a None as an `Optional`.
        plain = keras.tree.map_structure(
            lambda item: None if isinstance(item, tf.experimental.Optional) else item, local
        )
        with contextlib.suppress(RuntimeError):  # its own step may need no `call`
            keras_models.build_symbolically(model, plain)
    return lambda: step(batch)


def _untracked_variables(model: keras.Model) -> list[tf.Variable]:
    """Keras 3 does not count a `tf.Variable` among a layer's weights."""
    held = (value for layer in keras_layers.all_layers(model) for value in vars(layer).values())
    return [value for value in held if issubclass(type(value), tf.Variable)]


def _written_state(model: keras.Model, run: Any) -> list[tf.Variable]:
    """The variables that no optimizer trains. If `run` is traced, only those that it writes."""
    optimizers = map(keras_optimizers.innermost, keras_models.optimizers_of(model))
    trained = {id(v) for own in optimizers for v in keras_optimizers.known_variables(own)}
    variables = (*model.weights, *_untracked_variables(model))
    state = _per_replica(model, [v for v in variables if id(v) not in trained])
    if tf.executing_eagerly():
        return state
    written = {id(handle) for handle, _ in effects.written_variables(run.graph, REFUSES_ITSELF)}
    return [variable for variable in state if id(variable.handle) in written]


def _metrics(model: keras.Model, skips: Skips) -> list[tf.Variable]:
    return _per_replica(model, model.metrics_variables if skips.restores_metrics else [])


def _per_replica(model: keras.Model, variables: Sequence[Any]) -> list[tf.Variable]:
    """Each replica's own copy of each variable. Assigning to those needs no allreduce."""
    copies_of = model.distribute_strategy.experimental_local_results
    return [copy for variable in variables for copy in copies_of(floats.backend_value(variable))]


def _total(model: keras.Model, counters: Sequence[keras.Variable]) -> tf.Tensor:
    return tf.add_n([tf.identity(_per_replica(model, [counter])[0]) for counter in counters])


def _restored_log(log: Any, unrestored: Any, restored: Any) -> Any:
    """`restored` if the log is the metric's value. A custom step may log a value of its own."""
    log = tf.convert_to_tensor(log)
    if not log.dtype.is_floating or log.shape != tf.convert_to_tensor(restored).shape:
        return log
    unrestored, restored = tf.cast(unrestored, log.dtype), tf.cast(restored, log.dtype)
    return tf.where(tf.equal(log, unrestored) | tf.math.is_nan(unrestored), restored, log)
