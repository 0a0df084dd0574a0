"""`DistributedOptimizer`, which makes a step reduce over the ranks."""

from __future__ import annotations

import warnings
from typing import Any

import horovod.tensorflow as raw
import keras

from tf_mixed import settings
from tf_mixed.compat import keras_optimizers
from tf_mixed.fit import hooks
from tf_mixed.horovod.callbacks import automatic
from tf_mixed.horovod.exchange import Exchange, local_weights
from tf_mixed.horovod.group import HorovodGroup, group_of
from tf_mixed.horovod.team import Team
from tf_mixed.optimizers.base import ScalingOptimizer, step_of
from tf_mixed.optimizers.dynamic import DynamicLossScaleOptimizer
from tf_mixed.optimizers.fixed import FixedLossScaleOptimizer
from tf_mixed.optimizers.on_demand import OnDemandLossScaleOptimizer


def DistributedOptimizer(
    optimizer: keras.Optimizer,
    name: str | None = None,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Any = raw.Compression.none,
    sparse_as_dense: bool = False,
    gradient_predivide_factor: float = 1.0,
    op: int = raw.Average,
    backward_passes_per_step: int = 1,
    average_aggregated_gradients: bool = False,
    num_groups: int = 0,
    groups: int | list[list[Any]] | None = None,
    process_set: Any = raw.global_process_set,
    scale_local_gradients: bool = True,
) -> ScalingOptimizer:
    """Makes `optimizer` reduce its gradients over the ranks. Use the result from then on.

    The arguments are Horovod's. The result's `register_local_var(var)` has a variable trained by
    each rank's own gradient.

    Args:
        optimizer: One of tf_mixed's optimizers, Keras's `LossScaleOptimizer`, or a bare optimizer.
            The last gets dynamic loss scaling if the step computes in float16.
    """
    exchange = Exchange(
        *(device_dense, device_sparse, compression, sparse_as_dense, gradient_predivide_factor),
        *(op, num_groups, groups, Team(process_set), scale_local_gradients),
    )
    passes = settings.count("backward_passes_per_step", backward_passes_per_step)
    wrapper = _as_scaling_optimizer(optimizer)
    wrapper.name = name or wrapper.name
    if passes > 1 and has_schedule(wrapper):
        warnings.warn(
            f"The learning rate schedule advances once per update, so once in {passes} batches. "
            "Under Horovod's own optimizer it advances with each batch. If the schedule was "
            f"written for that, divide its numbers of steps by {passes}.",
            stacklevel=2,
        )
    join(wrapper, HorovodGroup(exchange, passes, average_aggregated_gradients))
    return wrapper


def PartialDistributedOptimizer(
    optimizer: keras.Optimizer,
    name: str | None = None,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Any = raw.Compression.none,
    sparse_as_dense: bool = False,
    gradient_predivide_factor: float = 1.0,
    op: int = raw.Average,
    groups: int | list[list[Any]] | None = None,
    process_set: Any = raw.global_process_set,
    local_layers: Any = None,
    scale_local_gradients: bool = True,
    backward_passes_per_step: int = 1,
    average_aggregated_gradients: bool = False,
) -> ScalingOptimizer:
    """A `DistributedOptimizer` under which each rank trains its own copy of some layers.

    Args:
        local_layers: A layer or a list of them, built or not.
        scale_local_gradients: Whether their gradients are divided by the number of ranks.
    """
    local_weights(local_layers)  # raises unless they are layers
    wrapper = DistributedOptimizer(
        *(optimizer, name, device_dense, device_sparse, compression, sparse_as_dense),
        *(gradient_predivide_factor, op, backward_passes_per_step, average_aggregated_gradients),
        groups=groups,
        process_set=process_set,
        scale_local_gradients=scale_local_gradients,
    )
    if group := group_of(wrapper):
        group.exchange.local_layers = local_layers
    return wrapper


def join(optimizer: ScalingOptimizer, group: HorovodGroup) -> None:
    step_of(optimizer).group = group
    hooks.extend(optimizer, automatic.EXTENSION)
    optimizer.register_local_var = group.register_local_var


def _as_scaling_optimizer(optimizer: keras.Optimizer) -> ScalingOptimizer:
    wrapper: ScalingOptimizer
    if isinstance(optimizer, ScalingOptimizer):
        return optimizer
    if isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
        wrapper = DynamicLossScaleOptimizer(
            optimizer.inner_optimizer, optimizer.initial_scale, optimizer.dynamic_growth_steps
        )
        if optimizer.built:
            store: dict[str, Any] = {}
            optimizer.save_own_variables(store)
            wrapper.load_own_variables(store)
    elif isinstance(optimizer, keras.Optimizer) and optimizer.loss_scale_factor:
        wrapper = FixedLossScaleOptimizer(optimizer, optimizer.loss_scale_factor)
    else:
        wrapper = OnDemandLossScaleOptimizer(optimizer)
    if wrapper.inner_optimizer.built:
        wrapper.build(keras_optimizers.known_variables(wrapper.inner_optimizer))
    return wrapper


def has_schedule(optimizer: keras.Optimizer) -> bool:
    """Whether a learning rate follows from the count of iterations."""
    schedule = keras.optimizers.schedules.LearningRateSchedule
    return any(isinstance(rate, schedule) for rate in keras_optimizers.rate_sources(optimizer))
