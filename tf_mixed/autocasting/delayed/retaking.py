"""Has `fit` train an `autocast` model at delayed scales, and retake each step that was unsound.

Such a step was refused by the optimizer and rolled back, on all replicas. It is taken again:

    while the scales are still moving    by the same program, at the scales that it has just found
    after that                           by a program that measures every operand, and cannot fail

If that keeps happening, the products that failed are measured for good, and the next time all are.
So a run compiles at most three programs.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, final

import keras
import numpy as np
import tensorflow as tf

from tf_mixed.autocasting import marking
from tf_mixed.autocasting.delayed import operand_scales
from tf_mixed.autocasting.delayed.scale_history import Retakes, ScaleHistory
from tf_mixed.autocasting.delayed.tracking import ScaleTracker
from tf_mixed.compat import keras_models
from tf_mixed.fit import hooks, rollback
from tf_mixed.fit.rollback import StepFunction
from tf_mixed.fit.runner import TrainFunction
from tf_mixed.graph import effects, self_scaled
from tf_mixed.optimizers.base import ScalingOptimizer, applied_steps, skipped_steps, step_of
from tf_mixed.optimizers.saving import MAX_PRODUCTS

ALL = frozenset(range(MAX_PRODUCTS))
_MOST_ATTEMPTS = 8  # at delayed scales, for one batch
_SMALLEST_MOVE = 4.0  # of a divisor, for which the same program gets another attempt
# One step in a hundred may be retaken, and eight more in a burst.
_DEBT_PER_RETAKE, _MOST_DEBT = 100, 800


def step_with_tracker(
    model: keras.Model, measured: frozenset[int], trackers: list[ScaleTracker]
) -> Callable[[Any], Any]:
    """`model.train_step` at delayed scales. Each trace of it adds to `trackers`."""
    train_step, history = model.train_step, ScaleHistory.of(model.optimizer)

    # Do not add `do_not_convert`: AutoGraph reaches the user's step through this function.
    def with_tracker(data: Any) -> Any:
        trackers.append(tracker := ScaleTracker(history.divisors, measured))
        with tracker.applied():
            return train_step(data)

    return with_tracker


@final
class Retaker:
    """The attempts at each step of one train function, as `fit.runner.Attempts` describes them."""

    def __init__(self, model: keras.Model) -> None:
        self._model, self._optimizer = model, model.optimizer
        self._history = ScaleHistory.of(model.optimizer)
        self._programs: dict[frozenset[int], StepFunction] = {}

    def was_refused(self) -> tf.Tensor:
        return self._history.was_unsound()

    def __call__(self) -> Iterator[StepFunction]:
        history = self._history
        start = history.divisors.value.numpy()
        yield self._program(_measured_in(start))
        if not (report := history.report.numpy())[-1].any():
            return
        step = applied_steps(self._optimizer) + skipped_steps(self._optimizer)
        known = (start, _with_retake(history.read_retakes(), step))
        # Ranks whose histories differ, as when only one has loaded a file, must still act alike.
        group = step_of(self._optimizer).group
        start, retakes = group.value_of_first(known) if group else known
        history.retakes.assign(retakes)
        state, is_first, is_frequent = start, retakes.latest_step == 0, retakes.debt > _MOST_DEBT
        attempts = 1
        while report[-1].any():
            failed, state = report[-1] > 0, state.copy()
            before, seen = state[:-1].copy(), report[:-1]
            state[:-1] = operand_scales.divisors_for_retake(before, seen)
            moves = np.abs(np.log(state[:-1] / before))[seen > 0]
            has_moved = attempts < _MOST_ATTEMPTS and (moves > np.log(_SMALLEST_MOVE)).any()
            # What no scale cures in the very first batch is likely to be in every batch.
            if is_frequent or (is_first and not has_moved):
                state[-1] = 1 if state[-1].any() else failed
                is_frequent, attempts = False, 0
                history.retakes.assign(retakes._replace(debt=0))
            elif not has_moved:  # the batch is an outlier, so forget it
                history.divisors.assign(np.concatenate([start[:-1], state[-1:]]))
                yield self._program(ALL)
                return
            history.divisors.assign(state)
            attempts += 1
            yield self._program(_measured_in(state))
            report = history.report.numpy()

    def _program(self, measured: frozenset[int]) -> StepFunction:
        if measured not in self._programs:
            self._programs[measured] = self._new_program(measured)
        return self._programs[measured]

    def _new_program(self, measured: frozenset[int]) -> StepFunction:
        trackers: list[ScaleTracker] = []
        model, history = self._model, self._history
        usual, measuring = (
            hooks.function_for(model, step_with_tracker(model, products, trackers))
            for products in (measured, ALL)
        )

        def trace(function: TrainFunction, batch: Any) -> tuple[Any, bool]:
            """Also whether the step can be retaken."""
            traced = rollback.trace(lambda batch: function(iter([batch])), batch)
            is_fit = _can_be_retaken(traced, trackers, bool(step_of(self._optimizer).group))
            trackers.clear()
            return traced, is_fit

        def program(batch: Any) -> Any:
            traced, is_fit = trace(usual, batch)
            if not is_fit and measured != ALL:
                traced, _ = trace(measuring, batch)
            return rollback.undone_if(self.was_refused, traced, [history.divisors, history.report])

        function: StepFunction = tf.function(program, autograph=False, reduce_retracing=True)
        return function


def _with_retake(earlier: Retakes, step: int) -> Retakes:
    debt = max(earlier.debt - max(step - earlier.latest_step, 0), 0) + _DEBT_PER_RETAKE
    return Retakes(earlier.retaken_steps + 1, debt, step)


def _measured_in(state: np.ndarray) -> frozenset[int]:
    return frozenset(np.flatnonzero(state[-1]).tolist())


def _can_be_retaken(traced: Any, trackers: list[ScaleTracker], has_group: bool) -> bool:
    # With float16 layers, per-layer scales would copy the backward pass without its tracker.
    return (
        effects.can_be_repeated(traced.graph, has_group)
        and not self_scaled.computes_in_float16(traced.graph.get_operations())
        and all(tracker.has_judged_all() for tracker in trackers)
    )


def attach(model: keras.Model) -> None:
    """Call it whenever the model has made its train function."""
    optimizers = keras_models.optimizers_of(model)
    optimizer = keras_models.compiled_with(model, "optimizer")
    if not isinstance(optimizer, ScalingOptimizer) or len(optimizers) > 1 or model.run_eagerly:
        return
    # Within a window of several passes, the ranks do not talk, and so cannot agree on a retake.
    if (group := step_of(optimizer).group) and group.passes > 1:
        return
    if hooks.attempts_of(model) is None and marking.is_on(model, ["float16"]):
        hooks.runner_of(model).attempts = Retaker(model)
