"""Has `fit` train an `autocast` model at remembered scales, and retake each step that was unsound.

Such a step was refused by the optimizer and rolled back, on all replicas. It is taken again:

    while the scales are still moving    by the same program, at the scales that it has just found
    after that                           by a program that measures every operand, and cannot fail

If that keeps happening, the products that failed are measured for good, and the next time all are.
So a run compiles at most three programs. Importing this module registers the hook at its end.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, final

import keras
import numpy as np
import tensorflow as tf

from tf_mixed.autocasting import marking
from tf_mixed.autocasting.delayed import operand_scales
from tf_mixed.autocasting.delayed.operand_scales import MAX_PRODUCTS
from tf_mixed.autocasting.delayed.scale_history import History
from tf_mixed.autocasting.delayed.tracking import Ledger
from tf_mixed.compat import keras_models
from tf_mixed.fit import hooks, rollback
from tf_mixed.fit.rollback import StepFunction
from tf_mixed.fit.runner import TrainFunction
from tf_mixed.graph import effects
from tf_mixed.optimizers.base import (
    ScalingOptimizer,
    applied_steps,
    memory_of,
    step_of,
)
from tf_mixed.optimizers.per_layer.backward import linearity

ALL = frozenset(range(MAX_PRODUCTS))
_MOST_ATTEMPTS = 8  # at remembered scales, for one batch
_SMALLEST_MOVE = 4.0  # of a level, for which the same program gets another attempt
# One step in a hundred may be retaken, and eight more in a burst.
_DEBT_PER_RETAKE, _MOST_DEBT = 100, 800


def step_with_ledger(
    model: keras.Model, measured: frozenset[int], ledgers: list[Ledger]
) -> Callable[[Any], Any]:
    """`model.train_step` at remembered scales. Each trace of it adds to `ledgers`."""
    train_step, memory = model.train_step, memory_of(model.optimizer)

    # Do not add `do_not_convert`: AutoGraph reaches the user's step through this function.
    def with_ledger(data: Any) -> Any:
        ledgers.append(ledger := Ledger(memory.levels, measured))
        with ledger.applied():
            return train_step(data)

    return with_ledger


@final
class Retaker:
    """The attempts at each step of one train function, as `fit.runner.Attempts` describes them."""

    def __init__(self, model: keras.Model) -> None:
        self._model, self._optimizer = model, model.optimizer
        self._memory = memory_of(model.optimizer)
        self._programs: dict[frozenset[int], StepFunction] = {}

    def was_refused(self) -> tf.Tensor:
        return self._memory.was_unsound()

    def __call__(self) -> Iterator[StepFunction]:
        memory = self._memory
        start = memory.levels.value.numpy()
        yield self._program(_measured_in(start))
        if not (report := memory.report.numpy())[-1].any():
            return
        step = applied_steps(self._optimizer) + int(self._optimizer.skipped_steps.value.numpy())
        known = (start, _with_retake(memory.read_history(), step))
        # Ranks that remember differently, as when only one has loaded a file, must still act alike.
        group = step_of(self._optimizer).group
        start, history = group.value_of_first(known) if group else known
        memory.history.assign(history)
        state, is_first, is_frequent = start, history.latest_step == 0, history.debt > _MOST_DEBT
        attempts = 1
        while report[-1].any():
            failed, state = report[-1] > 0, state.copy()
            before, seen = state[:-1].copy(), report[:-1]
            state[:-1] = operand_scales.levels_for_retake(before, seen)
            moves = np.abs(np.log(state[:-1] / before))[seen > 0]
            has_moved = attempts < _MOST_ATTEMPTS and (moves > np.log(_SMALLEST_MOVE)).any()
            # What no scale cures in the very first batch is likely to be in every batch.
            if is_frequent or (is_first and not has_moved):
                state[-1] = 1 if state[-1].any() else failed
                is_frequent, attempts = False, 0
                memory.history.assign(history._replace(debt=0))
            elif not has_moved:  # the batch is an outlier, so forget it
                memory.levels.assign(np.concatenate([start[:-1], state[-1:]]))
                yield self._program(ALL)
                return
            memory.levels.assign(state)
            attempts += 1
            yield self._program(_measured_in(state))
            report = memory.report.numpy()

    def _program(self, measured: frozenset[int]) -> StepFunction:
        if measured not in self._programs:
            self._programs[measured] = self._new_program(measured)
        return self._programs[measured]

    def _new_program(self, measured: frozenset[int]) -> StepFunction:
        ledgers: list[Ledger] = []
        model, memory = self._model, self._memory
        usual, measuring = (
            hooks.function_for(model, step_with_ledger(model, products, ledgers))
            for products in (measured, ALL)
        )

        def trace(function: TrainFunction, batch: Any) -> tuple[Any, bool]:
            """Also whether the step can be retaken."""
            traced = rollback.trace(lambda batch: function(iter([batch])), batch)
            is_fit = _can_be_retaken(traced, ledgers, bool(step_of(self._optimizer).group))
            ledgers.clear()
            return traced, is_fit

        def program(batch: Any) -> Any:
            traced, is_fit = trace(usual, batch)
            if not is_fit and measured != ALL:
                traced, _ = trace(measuring, batch)
            return rollback.undone_if(self.was_refused, traced, [memory.levels, memory.report])

        function: StepFunction = tf.function(program, autograph=False, reduce_retracing=True)
        return function


def _with_retake(earlier: History, step: int) -> History:
    debt = max(earlier.debt - max(step - earlier.latest_step, 0), 0) + _DEBT_PER_RETAKE
    return History(earlier.retaken_steps + 1, debt, step)


def _measured_in(state: np.ndarray) -> frozenset[int]:
    return frozenset(np.flatnonzero(state[-1]).tolist())


def _can_be_retaken(traced: Any, ledgers: list[Ledger], has_group: bool) -> bool:
    # With float16 layers, per-layer scales would copy the backward pass without its ledger.
    return (
        effects.can_be_repeated(traced.graph, has_group)
        and not linearity.computes_in_float16(traced.graph.get_operations())
        and all(ledger.has_judged_all() for ledger in ledgers)
    )


def _attach(model: keras.Model) -> None:
    optimizers = keras_models.optimizers_of(model)
    optimizer = keras_models.compiled_with(model, "optimizer")
    if not isinstance(optimizer, ScalingOptimizer) or len(optimizers) > 1 or model.run_eagerly:
        return
    # Within a window of several passes, the ranks do not talk, and so cannot agree on a retake.
    if (group := step_of(optimizer).group) and group.passes > 1:
        return
    if hooks.attempts_of(model) is None and marking.is_on(model, ["float16"]):
        hooks.runner_of(model).attempts = Retaker(model)


hooks.AFTER_TRAIN_FUNCTION.append(_attach)
