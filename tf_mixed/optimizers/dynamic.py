"""One scale that grows and backs off."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, final

import keras

from tf_mixed import settings
from tf_mixed.optimizers.base import ScalingOptimizer
from tf_mixed.optimizers.outer_rule import DEFAULT_MAX_SCALE, DEFAULT_MIN_SCALE, OuterRule
from tf_mixed.optimizers.scaler import Scaler


@dataclass
class DynamicSettings:
    """Users may change them until a step is traced, so the rule is made anew for each trace."""

    initial_scale: float = 2.0**15
    dynamic_growth_steps: int = 2000
    growth_factor: float = 2.0
    backoff_factor: float = 0.5
    hysteresis: int = 1
    min_scale: float | None = None
    max_scale: float | None = None

    def __post_init__(self) -> None:
        self.initial_scale = settings.scale("initial_scale", self.initial_scale)
        self.dynamic_growth_steps = self.outer_rule().growth_steps

    def outer_rule(self) -> OuterRule:
        start = self.initial_scale
        low = min(DEFAULT_MIN_SCALE, start) if self.min_scale is None else self.min_scale
        high = max(DEFAULT_MAX_SCALE, start) if self.max_scale is None else self.max_scale
        rule = OuterRule(
            settings.count("dynamic_growth_steps", self.dynamic_growth_steps),
            settings.real("growth_factor", self.growth_factor, above=1, below=2.0**64),
            settings.real("backoff_factor", self.backoff_factor, above=0, below=1),
            settings.count("hysteresis", self.hysteresis),
            settings.scale("min_scale", low),
            settings.scale("max_scale", high),
        )
        if not low <= start <= high:
            raise ValueError(
                "`initial_scale` must lie between `min_scale` and `max_scale`. Received: "
                f"min_scale={self.min_scale}, initial_scale={start}, max_scale={self.max_scale}"
            )
        return rule


@final
class DynamicScaler(Scaler):
    settings: DynamicSettings

    def outer_rule(self) -> OuterRule:
        return self.settings.outer_rule()


@keras.saving.register_keras_serializable(package="tf_mixed")
class DynamicLossScaleOptimizer(ScalingOptimizer):
    """Replaces `keras.optimizers.LossScaleOptimizer`, with the same arguments and defaults.

        finite gradients:  apply; after `dynamic_growth_steps` in a row, scale *= growth_factor
        otherwise:         skip; from the `hysteresis`-th skip in a row, scale *= backoff_factor

    After a run of non-finite losses, the scale returns to where it was.

    Args:
        inner_optimizer: The Keras optimizer to wrap.
        initial_scale: The first loss scale.
        dynamic_growth_steps: Applied steps in a row after which the scale grows.
        name: The optimizer's name.
        growth_factor: Above 1.
        backoff_factor: Between 0 and 1.
        hysteresis: The skip in a row at which backing off starts. An applied step resets it,
            as under DeepSpeed's `consecutive_hysteresis=True`.
        min_scale: The lowest scale. By default 2**-64.
        max_scale: The highest scale. By default 2**32, or `initial_scale` if that is higher.
    """

    def __init__(
        self,
        inner_optimizer: keras.Optimizer,
        initial_scale: float = 2.0**15,
        dynamic_growth_steps: int = 2000,
        name: str | None = None,
        *,
        growth_factor: float = 2.0,
        backoff_factor: float = 0.5,
        hysteresis: int = 1,
        min_scale: float | None = None,
        max_scale: float | None = None,
        **kwargs: Any,
    ) -> None:
        chosen = DynamicSettings(
            initial_scale=initial_scale,
            dynamic_growth_steps=dynamic_growth_steps,
            growth_factor=growth_factor,
            backoff_factor=backoff_factor,
            hysteresis=hysteresis,
            min_scale=min_scale,
            max_scale=max_scale,
        )
        super().__init__(inner_optimizer, DynamicScaler, chosen, name, **kwargs)
