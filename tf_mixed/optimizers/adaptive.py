"""The optimizer with a scale per layer, and its settings. `per_layer/` has its scaler."""

from __future__ import annotations

import dataclasses
from typing import Any, cast

import keras

from tf_mixed import settings
from tf_mixed.optimizers.base import ScalingOptimizer, step_of
from tf_mixed.optimizers.dynamic import DynamicSettings
from tf_mixed.optimizers.per_layer.rules.approx_range import ApproxRange
from tf_mixed.optimizers.per_layer.rules.closed_loop import ClosedLoop
from tf_mixed.optimizers.per_layer.rules.layers import LayerRule
from tf_mixed.optimizers.per_layer.scaler import PerLayerScaler


@dataclasses.dataclass
class AdaptiveSettings(DynamicSettings):
    rule: str = "closed_loop"
    refresh_interval: int = 1
    underflow_threshold: float | None = None
    max_layer_factor: float | None = None
    max_accumulated_factor: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self.refresh_interval = settings.count("refresh_interval", self.refresh_interval)
        self.layer_rule()

    def layer_rule(self) -> LayerRule:
        of_paper = {f.name: vars(self)[f.name] for f in dataclasses.fields(ApproxRange)}
        given = {name: value for name, value in of_paper.items() if value is not None}
        if self.rule == "approx_range":
            checked = {name: settings.scale(name, value) for name, value in given.items()}
            rule = ApproxRange(**checked)
            settings.real("underflow_threshold", rule.underflow_threshold, above=0, below=1)
            return rule
        if self.rule != "closed_loop":
            raise ValueError(
                f'`rule` must be "closed_loop" or "approx_range". Received: rule={self.rule!r}'
            )
        if given:
            raise ValueError(
                f"`{next(iter(given))}` has no effect on the default rule. Pass "
                '`rule="approx_range"` with it, or leave it out.'
            )
        return ClosedLoop()


@keras.saving.register_keras_serializable(package="tf_mixed")
class AdaptiveLossScaleOptimizer(ScalingOptimizer):
    """Gives each layer's float16 gradient a power-of-two scale of its own.

    It needs no change to the model. It also keeps an outer scale, as `DynamicLossScaleOptimizer`
    does, which serves alone in eager execution and at ops that are not known to be linear. Where
    it cannot be sure of doing better, it does what that one scale would.

    Args:
        inner_optimizer: The Keras optimizer to wrap.
        initial_scale: The first outer scale.
        dynamic_growth_steps: Applied steps in a row after which the outer scale grows.
        name: The optimizer's name.
        rule: `"closed_loop"`, or `"approx_range"` for the rule of Zhao et al. (2020).
        refresh_interval: `layer_scales` is updated on every n-th step and after a skipped one.
            Under `"approx_range"`, layers reuse those scales between. The default rule measures
            on every step, since that costs next to nothing.
        underflow_threshold: For `"approx_range"`, the share of entries allowed to underflow.
            By default 1e-3.
        max_layer_factor: For `"approx_range"`, the most that one layer may raise the scale by.
            By default 16.
        max_accumulated_factor: For `"approx_range"`, the most that all layers together may raise
            it by. By default 1024.
        **kwargs: The other arguments of `DynamicLossScaleOptimizer`, for the outer scale.
    """

    def __init__(
        self,
        inner_optimizer: keras.Optimizer,
        initial_scale: float = 2.0**15,
        dynamic_growth_steps: int = 2000,
        name: str | None = None,
        *,
        rule: str = "closed_loop",
        refresh_interval: int = 1,
        underflow_threshold: float | None = None,
        max_layer_factor: float | None = None,
        max_accumulated_factor: float | None = None,
        **kwargs: Any,
    ) -> None:
        outer = [f.name for f in dataclasses.fields(DynamicSettings) if f.name in kwargs]
        chosen = AdaptiveSettings(
            initial_scale,
            dynamic_growth_steps,
            **{name: kwargs.pop(name) for name in outer},
            rule=rule,
            refresh_interval=refresh_interval,
            underflow_threshold=underflow_threshold,
            max_layer_factor=max_layer_factor,
            max_accumulated_factor=max_accumulated_factor,
        )
        super().__init__(inner_optimizer, PerLayerScaler, chosen, name, **kwargs)

    @property
    def layer_scales(self) -> dict[str, float]:
        """The scale of each layer's gradient by layer path, the outer scale included.

        It lists layers with trainable weights, and is empty before the optimizer is built.
        """
        return cast(PerLayerScaler, step_of(self).scaler).layer_scales()
