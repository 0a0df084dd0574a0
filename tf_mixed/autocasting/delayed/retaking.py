"""Has `fit` train an `autocast` model at delayed scales, and retake each step that was unsound.

Such a step was refused by the optimizer and rolled back, on all replicas. It is taken again:

    while the scales are still moving    by the same program, at the scales that it has just found
    after that                           by the user's float32 program, which cannot fail

If that keeps happening, the products that failed are measured for good. Each such change compiles
the step anew, so the third has all products measured.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, final

import keras
import numpy as np
import tensorflow as tf

from tf_mixed.autocasting import marking
from tf_mixed.autocasting.delayed import operand_scales
from tf_mixed.autocasting.delayed.operand_scales import MEASURE, MEASURE_ALL
from tf_mixed.autocasting.delayed.scale_history import Retakes, ScaleHistory
from tf_mixed.autocasting.delayed.tracking import AS_IN_ANY_LOOP, Measured, ScaleTracker
from tf_mixed.compare import modes
from tf_mixed.compat import keras_layers, keras_models, tf_graphs
from tf_mixed.fit import hooks, rollback
from tf_mixed.fit.rollback import StepFunction
from tf_mixed.fit.runner import Runner, TrainFunction
from tf_mixed.graph import effects, self_scaled
from tf_mixed.optimizers.base import applied_steps, skipped_steps, step_of, wrappers_of

_MOST_ATTEMPTS = 8  # at delayed scales, for one batch
_SMALLEST_MOVE = 4.0  # of a divisor, for which the same program gets another attempt
# One step in a hundred may be retaken, and eight more in a burst. One that no scale cures counts
# five times, since the next batch is likely to be of its kind.
_DEBT_PER_RETAKE, _DEBT_OF_FLOAT32, _MOST_DEBT = 100, 400, 800
_MOST_CHANGES = 2
_FLOAT32 = AS_IN_ANY_LOOP._replace(is_float32=True)


def step_with_tracker(
    model: keras.Model, history: ScaleHistory, measured: Measured, trackers: list[ScaleTracker]
) -> Callable[[Any], Any]:
    """`model.train_step` as `measured` has it. Each trace adds to `trackers`."""
    train_step = model.train_step
    mode = modes.suspended if measured.is_float32 else contextlib.nullcontext

    # Do not add `do_not_convert`: AutoGraph reaches the user's step through this function.
    def with_tracker(data: Any) -> Any:
        trackers.append(tracker := ScaleTracker(history.divisors, measured))
        with tracker.applied(), mode():
            return train_step(data)

    return with_tracker


@final
class Retaker:
    """The attempts at each step of one train function, as `fit.runner.Attempts` describes them."""

    def __init__(self, runner: Runner) -> None:
        self._runner, self._model = runner, runner.model
        self._optimizer = wrappers_of(runner.model)[0]
        self._history = ScaleHistory.of(self._optimizer)
        self._programs: dict[Measured, StepFunction] = {}
        self._changes = 0

    def was_refused(self) -> tf.Tensor | None:
        is_judged = tf_graphs.uses(tf_graphs.current_graph(), self._history.report)
        return self._history.was_unsound() if is_judged else None

    def __call__(self) -> Iterator[StepFunction]:
        history = self._history
        yield self._program(history.measured())
        start = history.divisors.value.numpy()  # a refused step has left them as they were
        step = applied_steps(self._optimizer) + skipped_steps(self._optimizer)
        known = (start, _with_retake(history.read_retakes(), step), self._changes)
        # Ranks whose histories differ, as when only one has loaded a file, must still act alike.
        group = step_of(self._optimizer).group
        start, retakes, self._changes = group.value_of_first(known) if group else known
        state, attempts, is_first = start, 1, (start[:-1] == 1).all()
        while True:
            report = history.report.numpy()
            cures, state = report[-1], state.copy()
            before, seen = state[:-1].copy(), report[:-1]
            state[:-1] = operand_scales.divisors_for_retake(before, seen)
            moves = np.abs(np.log(state[:-1] / before))[seen > 0]
            goes_on = attempts < _MOST_ATTEMPTS and (moves > np.log(_SMALLEST_MOVE)).any()
            if not goes_on:
                retakes = retakes._replace(debt=retakes.debt + _DEBT_OF_FLOAT32)
            # What no scale cures in the very first batch is likely to be in every batch.
            if retakes.debt > _MOST_DEBT or (is_first and not goes_on):
                self._changes, attempts = self._changes + 1, 0
                cures = np.minimum(cures, MEASURE) if goes_on else cures  # stale scales fail all
                is_for_all = self._changes > _MOST_CHANGES or MEASURE_ALL in cures
                # A pretrained language model soon has such rows too, so spare it a compilation.
                is_for_all |= is_first and _trains_embedding(self._model)
                state[-1] = np.maximum(state[-1], np.maximum(cures, MEASURE * is_for_all))
                retakes = retakes._replace(debt=0)
                # Only a verdict could tell whether measuring serves rows so far apart.
                goes_on = MEASURE_ALL not in cures
            if not goes_on:  # the batch may be an outlier, so forget its scales
                state[:-1] = start[:-1]
            history.write(state, retakes)
            attempts += 1
            yield self._program(history.measured() if goes_on else _FLOAT32)

    def _program(self, measured: Measured) -> StepFunction:
        if measured not in self._programs:
            self._programs[measured] = self._new_program(measured)
        return self._programs[measured]

    def _new_program(self, measured: Measured) -> StepFunction:
        trackers: list[ScaleTracker] = []
        model, history = self._model, self._history
        usual, measuring = (
            hooks.function_for(self._runner, step_with_tracker(model, history, products, trackers))
            for products in (measured, AS_IN_ANY_LOOP)
        )

        def trace(function: TrainFunction, batch: Any) -> tuple[Any, bool]:
            """Also whether the step can be retaken."""
            traced = rollback.trace(lambda batch: function(iter([batch])), batch)
            is_fit = _can_be_retaken(traced, trackers, bool(step_of(self._optimizer).group))
            trackers.clear()
            return traced, is_fit

        def program(batch: Any) -> Any:
            traced, is_fit = trace(usual, batch)
            if not (is_fit or measured.is_float32):
                return trace(measuring, batch)[0]()
            if not tf_graphs.uses(traced.graph, history.report):
                return traced()
            return rollback.undone_if(history.was_unsound, traced, history.report)

        function: StepFunction = tf.function(program, autograph=False, reduce_retracing=True)
        return function


def _trains_embedding(model: keras.Model) -> bool:
    layers = keras_layers.all_layers(model)
    return any(isinstance(x, keras.layers.Embedding) and x.trainable_weights for x in layers)


def _with_retake(earlier: Retakes, step: int) -> Retakes:
    debt = max(earlier.debt - max(step - earlier.latest_step, 0), 0) + _DEBT_PER_RETAKE
    return Retakes(earlier.retaken_steps + 1, debt, step)


def _can_be_retaken(traced: Any, trackers: list[ScaleTracker], has_group: bool) -> bool:
    # With float16 layers, per-layer scales would copy the backward pass without its tracker.
    return (
        effects.can_be_repeated(traced.graph, has_group)
        and not self_scaled.computes_in_float16(traced.graph.get_operations())
        and all(tracker.has_judged_all() for tracker in trackers)
    )


def attach(model: keras.Model) -> None:
    """Call it whenever the model has made its train function."""
    wrappers = wrappers_of(model)
    if not len(wrappers) == len(keras_models.optimizers_in_step(model)) == 1 or model.run_eagerly:
        return
    # Within a window of several passes, the ranks do not talk, and so cannot agree on a retake.
    if (group := step_of(wrappers[0]).group) and group.passes > 1:
        return
    if marking.is_on(model, ["float16"]) and (runner := hooks.runner_of(model)).attempts is None:
        runner.attempts = Retaker(runner)
    if isinstance(history := step_of(wrappers[0]).judge, ScaleHistory):
        history.forget_measured()  # a file or another rank may give it other values
