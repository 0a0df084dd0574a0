"""`LossScaleMonitor`."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import keras
import numpy as np
import tensorflow as tf

from tf_mixed import plots, settings
from tf_mixed.fit import hooks
from tf_mixed.fit.runner import Client
from tf_mixed.optimizers import saving
from tf_mixed.optimizers.adaptive import AdaptiveLossScaleOptimizer
from tf_mixed.optimizers.base import (
    ScalingOptimizer,
    applied_steps,
    scaling_optimizers_of,
    skipped_steps,
    step_of,
)

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class LossScaleMonitor(keras.callbacks.Callback):
    """Adds the scales and the skipped steps to the logs, and records each layer's scale.

    The logs get `loss_scale` and `skipped_steps`, under per-layer scales `layer_scale_min` and
    `layer_scale_max`, and under `autocast` `retaken_steps`. Every other callback sees them,
    whatever the order. A `TensorBoard` callback also gets a histogram of the layers' scales for
    each epoch. If the model holds several optimizers, `loss_scale` is the first one's, and the rest
    is of all.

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
        self._is_first_step = True
        self._layer_scales: dict[str, float] = {}  # the latest sample
        self._writers: list[Any] = []

    @property
    def steps(self) -> list[int]:
        """The step of each sample, counted over the whole run, before a resume too."""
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
        self._optimizers = scaling_optimizers_of(self.model, "LossScaleMonitor")
        self._skipped, self._is_first_step = None, True
        others = hooks.all_callbacks()
        self._log_dirs = [c.log_dir for c in others if isinstance(c, keras.callbacks.TensorBoard)]
        # The scale, each optimizer's skipped steps, and then any counts of retaken steps.
        steps = list(map(step_of, self._optimizers))
        watched = [steps[0].scaler.variables["dynamic_scale"]]
        watched += [optimizer.skipped_steps for optimizer in self._optimizers]
        watched += [step.scale_history[saving.RETAKES] for step in steps if step.scale_history]
        self._watched, self._latest = watched, list[float]()
        client = Client(
            watched=watched,
            readings=self._latest,
            before_steps=self._count_earlier_skips,
            after_steps=self._record,
            logs=self._logs,
            optimizers=self._optimizers,
        )
        hooks.attach(self.model, client)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        if not self._layer_scales:
            return
        # Write to a separate folder: TensorBoard reads only the newest file in each one.
        self._writers = self._writers or [
            tf.summary.create_file_writer(os.path.join(folder, "scales"))
            for folder in self._log_dirs
        ]
        for writer in self._writers:
            with writer.as_default(epoch), tf.summary.record_if(True):
                tf.summary.histogram("layer_scales_log2", np.log2([*self._layer_scales.values()]))
            writer.flush()

    def on_train_end(self, logs: Any = None) -> None:
        hooks.detach_all(self.model)
        while self._writers:
            self._writers.pop().close()

    def _count_earlier_skips(self) -> None:
        # `on_train_begin` is too early: a backup may be restored or a state broadcast after it.
        if self._skipped is None:
            self._skipped = sum(map(skipped_steps, self._optimizers))

    def _record(self, steps: int, batch: Any) -> None:
        skips = self._readings()[1 : 1 + len(self._optimizers)]
        earlier, self._skipped = self._skipped or 0, int(sum(skips))
        if self._is_first_step:
            # A GAN's critic may take several steps to a batch, and a spare optimizer none.
            taken = min(filter(None, map(_steps_of, self._optimizers)), default=0)
            self._timeline.steps = max(self._timeline.steps, taken - steps)
            self._is_first_step = False
            self._sample()
        self._timeline.add(steps, max(self._skipped - earlier, 0), self._sample)

    def _sample(self) -> dict[str, float]:
        adaptive = (o for o in self._optimizers if isinstance(o, AdaptiveLossScaleOptimizer))
        self._layer_scales = {name: s for o in adaptive for name, s in o.layer_scales.items()}
        return {**self._layer_scales, "(loss)": self._outer_scale()}

    def _outer_scale(self) -> float:
        return self._readings()[0] if step_of(self._optimizers[0]).scaler.demand.is_needed else 1.0

    def _readings(self) -> list[float]:
        return self._latest or [float(np.ravel(v.value.numpy())[0]) for v in self._watched]

    def _logs(self, is_epoch_end: bool) -> dict[str, float]:
        if is_epoch_end:
            self._sample()
        logs = {"loss_scale": self._outer_scale(), "skipped_steps": self._skipped or 0}
        if retakes := self._readings()[1 + len(self._optimizers) :]:
            logs["retaken_steps"] = int(sum(retakes))
        if scales := self._layer_scales.values():
            logs.update(layer_scale_min=min(scales), layer_scale_max=max(scales))
        return logs


def _steps_of(optimizer: ScalingOptimizer) -> int:
    group = step_of(optimizer).group
    return (applied_steps(optimizer) + skipped_steps(optimizer)) * (group.passes if group else 1)


@dataclass
class Column:
    first_step: int
    scales: dict[str, float]  # sampled when the column began
    skipped: int = 0


@dataclass
class Timeline:
    """A record whose size does not grow with the run.

    It has columns of `stride` steps. When there are too many, neighbours merge and that doubles.
    """

    stride: int
    max_columns: int
    steps: int = 0
    columns: list[Column] = field(default_factory=list)

    def add(self, steps: int, skipped: int, read_scales: Callable[[], dict[str, float]]) -> None:
        if self._is_due() and len(self.columns) >= self.max_columns:
            for kept, dropped in zip(self.columns[::2], self.columns[1::2], strict=False):
                kept.skipped += dropped.skipped
            self.columns, self.stride = self.columns[::2], 2 * self.stride
        if self._is_due():
            self.columns.append(Column(self.steps, read_scales()))
        self.columns[-1].skipped += skipped
        self.steps += steps

    def _is_due(self) -> bool:
        return not self.columns or self.steps >= self.columns[-1].first_step + self.stride
