"""What goes around a bare optimizer under Horovod, and stands in for it under `autocast`.

It lives here so that saved models open without Horovod.
"""

from __future__ import annotations

from typing import Any, final

import keras

from tf_mixed.optimizers.base import ScalingOptimizer
from tf_mixed.optimizers.dynamic import DynamicSettings
from tf_mixed.optimizers.outer_rule import OuterRule
from tf_mixed.optimizers.scaler import Scaler


@final
class OnDemandScaler(Scaler):
    settings: DynamicSettings
    presumes_demand = False

    def outer_rule(self) -> OuterRule:
        return self.settings.outer_rule()


@keras.saving.register_keras_serializable(package="tf_mixed")
class OnDemandLossScaleOptimizer(ScalingOptimizer):
    """Scales the loss dynamically if the step computes in float16, and otherwise not at all."""

    def __init__(
        self, inner_optimizer: keras.Optimizer, name: str | None = None, **settings: Any
    ) -> None:
        super().__init__(inner_optimizer, OnDemandScaler, DynamicSettings(**settings), name)
