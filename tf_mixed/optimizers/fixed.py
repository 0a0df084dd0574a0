"""One constant scale."""

from __future__ import annotations

from typing import Any

import keras

from tf_mixed import settings
from tf_mixed.optimizers import saving
from tf_mixed.optimizers.base import ScalingOptimizer
from tf_mixed.rules.outer import OuterRule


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
        super().__init__(inner_optimizer, settings.scale("scale", scale), name=name)

    @property
    def scale(self) -> float:
        return float(self.initial_scale)

    def _outer_rule(self) -> OuterRule:
        return OuterRule(min_scale=self.scale, max_scale=self.scale)

    def _load(self, state: saving.SavedState) -> None:
        super()._load(state)
        self.dynamic_scale.assign(self.scale)  # the state may come from another scale

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "scale": self.scale}
