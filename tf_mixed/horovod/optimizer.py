"""`DistributedOptimizer` and `load_model`."""

from __future__ import annotations

from typing import Any

import horovod.tensorflow as raw
import keras

from tf_mixed import internals, settings
from tf_mixed.horovod import collectives
from tf_mixed.horovod.exchange import Exchange
from tf_mixed.horovod.reduction import OverRanks
from tf_mixed.optimizers.base import ScalingOptimizer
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
    """Makes `optimizer` reduce its gradients over all ranks. Use the result from then on.

    The arguments are Horovod's. `scale_local_gradients` has nothing to act on, since no variable
    can be local to a rank.

    Args:
        optimizer: One of tf_mixed's optimizers, Keras's `LossScaleOptimizer`, or a bare optimizer.
            The last gets dynamic loss scaling if the step computes in float16.
    """
    collectives.require_all_ranks(process_set)
    exchange = Exchange(
        *(device_dense, device_sparse, compression, sparse_as_dense),
        *(gradient_predivide_factor, op, num_groups, groups),
    )
    passes = settings.count("backward_passes_per_step", backward_passes_per_step)
    wrapper = _as_scaling_optimizer(optimizer)
    wrapper.name = name or wrapper.name
    wrapper._reduction = OverRanks(exchange, passes, average_aggregated_gradients)
    return wrapper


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
    elif getattr(optimizer, "loss_scale_factor", None):
        wrapper = FixedLossScaleOptimizer(optimizer, optimizer.loss_scale_factor)
    else:
        wrapper = OnDemandLossScaleOptimizer(optimizer)
    if wrapper.inner_optimizer.built:
        wrapper.build(internals.known_variables(wrapper.inner_optimizer))
    return wrapper


def load_model(
    filepath: Any,
    custom_optimizers: list[type] | None = None,
    custom_objects: dict[str, Any] | None = None,
    compression: Any = raw.Compression.none,
    legacy_opts: bool = False,
    **options: Any,
) -> keras.Model:
    """Loads a Keras model and distributes its optimizer, whose state is kept.

    Args:
        **options: More arguments for `DistributedOptimizer`. A saved model holds none of them.
    """
    if legacy_opts:
        raise ValueError("`legacy_opts` is not supported: Keras 3 has no legacy optimizers.")
    named = {cls.__name__: cls for cls in custom_optimizers or ()}
    model = keras.saving.load_model(filepath, {**named, **(custom_objects or {})})
    if getattr(model, "optimizer", None) is not None:
        optimizer = DistributedOptimizer(model.optimizer, compression=compression, **options)
        internals.replace_optimizer(model, optimizer)
    return model
