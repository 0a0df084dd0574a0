"""`LossScaleMonitor`."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import keras
import tensorflow as tf

from tf_mixed import plots, settings, step_hooks
from tf_mixed.callbacks.timeline import Timeline
from tf_mixed.optimizers.adaptive import AdaptiveLossScaleOptimizer
from tf_mixed.optimizers.base import ScalingOptimizer

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class LossScaleMonitor(keras.callbacks.Callback):
    """Adds `loss_scale` and `skipped_steps` to the logs, and records each layer's scale.

    Every other callback sees the logs, whatever the order. If the model holds several optimizers,
    the scale is the first one's, and the skipped steps are those of all.

    Args:
        every: The steps between samples of the layers' scales.
        max_samples: When this many are held, every second one is dropped and `every` doubles.
    """

    def __init__(self, every: int = 10, max_samples: int = 512) -> None:
        super().__init__()
        self._timeline = Timeline(
            settings.count("every", every), max(2, settings.count("max_samples", max_samples))
        )
        self._optimizers: list[ScalingOptimizer] = []
        self._skipped: int | None = None
        self._logs: dict[str, float] = {}

    @property
    def steps(self) -> list[int]:
        """The step of each sample, counted over all `fit` calls with this callback."""
        return [column.first_step for column in self._timeline.columns]

    @property
    def scales(self) -> dict[str, list[float]]:
        """The samples by layer. The outer scale is under `"(loss)"`."""
        columns = self._timeline.columns
        names = {name: None for column in columns for name in column.scales}
        return {name: [c.scales.get(name, float("nan")) for c in columns] for name in names}

    @property
    def skipped(self) -> list[int]:
        """How many steps were skipped from each sample to the next."""
        return [column.skipped for column in self._timeline.columns]

    def plot(self, path: Any = None) -> Figure:
        """Returns a heat map of the scales by layer and step, and saves it if given a `path`."""
        if not self._timeline.columns:
            raise ValueError("There is nothing to plot yet. Pass this callback to `fit` first.")
        return plots.scale_map([*self.steps, self._timeline.steps], self.scales, self.skipped, path)

    def on_train_begin(self, logs: Any = None) -> None:
        self._optimizers = step_hooks.scaling_optimizers_of(self.model, "LossScaleMonitor")
        self._skipped = None
        step_hooks.attach(
            self.model, step_hooks.Hook(0, self._logging, step_logs=lambda: self._logs)
        )

    def on_train_end(self, logs: Any = None) -> None:
        step_hooks.detach(self.model)

    def _logging(self, function: step_hooks.Function) -> step_hooks.Function:
        def run(iterator: Iterator[Any]) -> Any:
            before = self._count_skips() if self._skipped is None else self._skipped
            logs = function(iterator)
            self._skipped = self._count_skips()
            self._logs = {
                "loss_scale": float(self._optimizers[0]._current_scale()),
                "skipped_steps": self._skipped,
            }
            newly_skipped = max(self._skipped - before, 0)
            self._timeline.add(self.model.steps_per_execution, newly_skipped, self._read_scales)
            return logs

        return run

    def _count_skips(self) -> int:
        return sum(int(tf.convert_to_tensor(o.skipped_steps.value)) for o in self._optimizers)

    def _read_scales(self) -> dict[str, float]:
        scales: dict[str, float] = {}
        for optimizer in self._optimizers:
            if isinstance(optimizer, AdaptiveLossScaleOptimizer):
                scales.update(optimizer.layer_scales)
        return {**scales, "(loss)": self._logs["loss_scale"]}
