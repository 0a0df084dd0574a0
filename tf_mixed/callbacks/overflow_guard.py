"""`OverflowGuard`."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from typing import Any

import keras

from tf_mixed import settings, step_hooks
from tf_mixed.callbacks import undo
from tf_mixed.diagnosis import cause
from tf_mixed.optimizers.adaptive import AdaptiveLossScaleOptimizer
from tf_mixed.optimizers.base import ScalingOptimizer
from tf_mixed.rules.outer import DEFAULT_MIN_SCALE


class OverflowGuard(keras.callbacks.Callback):
    """Makes a skipped step leave no trace, and explains skips that go on.

    Batch-norm statistics and metrics stay as they were before a skipped step.

    Args:
        warn_after: The skipped steps in a row after which it warns, naming the cause.
        stop_after: The skipped steps in a row after which `fit` ends, with the weights of the last
            applied step. `None` never stops.

    Attributes:
        stopped: Whether it ended the last `fit`.
        message: Its latest explanation, or `None`.
    """

    def __init__(self, warn_after: int = 20, stop_after: int | None = 100) -> None:
        super().__init__()
        self.warn_after = settings.count("warn_after", warn_after)
        self.stop_after = None if stop_after is None else settings.count("stop_after", stop_after)
        self.stopped = False
        self.message: str | None = None
        self._optimizers: list[ScalingOptimizer] = []
        self._epoch_trained = False

    def on_train_begin(self, logs: Any = None) -> None:
        self._optimizers = step_hooks.scaling_optimizers_of(self.model, "OverflowGuard")
        self.stopped, self.message = False, None
        hook = step_hooks.Hook(
            1, self._watching, undo.undoing_step, trained_nothing=lambda: not self._epoch_trained
        )
        step_hooks.attach(self.model, hook)

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._epoch_trained = False

    def on_train_end(self, logs: Any = None) -> None:
        step_hooks.detach(self.model)

    def _watching(self, function: step_hooks.Function) -> step_hooks.Function:
        stop_after = self.stop_after or float("inf")
        warn_after = min(self.warn_after, stop_after)
        run_length, warned = 0, False

        def run(iterator: Iterator[Any]) -> Any:
            nonlocal run_length, warned
            # Batches pass through Python, where they can be examined, only while steps are skipped.
            batches = None
            if run_length > 0 or warn_after == 1:
                batches = step_hooks.next_batches(self.model, iterator)
            logs = function(iterator if batches is None else iter(batches))
            earlier = run_length
            run_length = max(int(o.consecutive_skips.value.numpy()) for o in self._optimizers)
            self._epoch_trained |= run_length < earlier + self.model.steps_per_execution
            warned = warned and run_length >= warn_after
            if batches and run_length >= stop_after:
                self.stopped = self.model.stop_training = True
                self._say(run_length, batches[-1], "Training stops, with the last good weights.")
            elif batches and run_length >= warn_after and not warned:
                warned = True
                self._say(run_length, batches[-1], "")
            return logs

        return run

    def _say(self, run_length: int, batch: Any, consequence: str) -> None:
        optimizer = max(self._optimizers, key=lambda o: int(o.consecutive_skips.value.numpy()))
        batches = self.model.distribute_strategy.experimental_local_results(batch)
        explanation = cause.explain(self.model, batches, _scales_to_try(optimizer))
        self.message = (
            f"The last {run_length} steps were skipped. {explanation} {consequence}".strip()
        )
        warnings.warn(self.message, stacklevel=2)


def _scales_to_try(optimizer: ScalingOptimizer) -> list[float]:
    if isinstance(optimizer, AdaptiveLossScaleOptimizer):
        # The explanation runs under one scale, which must not overflow where the layers' own fit.
        return [max(min(1.0, *optimizer.layer_scales.values()), DEFAULT_MIN_SCALE), 1.0]
    # The scale has backed off since the steps failed, perhaps until the gradients vanish.
    return [float(optimizer._current_scale()), float(optimizer._own["last_good_scale"].numpy())]
