"""One constant scale."""

from __future__ import annotations

from dataclasses import dataclass
from typing import final

import keras

from tf_mixed import settings
from tf_mixed.optimizers.base import ScalingOptimizer
from tf_mixed.optimizers.outer_rule import OuterRule
from tf_mixed.optimizers.scaler import Scaler


@dataclass(frozen=True)
class FixedSettings:
    scale: float

    @property
    def initial_scale(self) -> float:
        return self.scale


@final
class FixedScaler(Scaler):
    settings: FixedSettings

    def after_loading(self) -> None:
        self.variables["dynamic_scale"].assign(self.settings.scale)  # it may have been another

    def outer_rule(self) -> OuterRule:
        return OuterRule(min_scale=self.settings.scale, max_scale=self.settings.scale)


@keras.saving.register_keras_serializable(package="tf_mixed")
class FixedLossScaleOptimizer(ScalingOptimizer):
    """Multiplies the loss by a constant, and skips steps whose gradients are not finite.

    Args:
        inner_optimizer: The Keras optimizer to wrap.
        scale: The loss scale.
        name: The optimizer's name.
    """

    def __init__(
        self, inner_optimizer: keras.Optimizer, scale: float, name: str | None = None
    ) -> None:
        chosen = FixedSettings(settings.scale("scale", scale))
        super().__init__(inner_optimizer, FixedScaler, chosen, name)
