"""The members and the variables of an optimizer."""

from __future__ import annotations

from typing import Any

import keras
import tensorflow as tf

from tf_mixed.compat import keras_models


def members(optimizer: keras.Optimizer) -> list[keras.Optimizer]:
    """The optimizers that do the work: those of a `MultiOptimizer`, or `optimizer` itself."""
    return list(getattr(optimizer, "optimizers", [optimizer]))


def members_in(model: keras.Model) -> list[keras.Optimizer]:
    return [member for own in keras_models.optimizers_of(model) for member in members(own)]


def innermost(optimizer: Any) -> Any:
    """What a loss-scale optimizer wraps. Anything else as it is."""
    is_wrapper = isinstance(optimizer, keras.optimizers.LossScaleOptimizer)
    return optimizer.inner_optimizer if is_wrapper else optimizer


def rate_sources(optimizer: keras.Optimizer) -> list[Any]:
    """What gives each member its learning rate: a variable, a schedule or a function."""
    return [member._learning_rate for member in members(innermost(optimizer))]


def is_overwritten(variable: Any) -> bool:
    """Whether its "gradient" is its next value, as for the scales of a float8 layer."""
    return bool(getattr(variable, "overwrite_with_gradient", False))


def known_variables(optimizer: keras.Optimizer) -> list[Any]:
    """The variables that `optimizer` was built for."""
    return list(optimizer._trainable_variables)


def variable_index(optimizer: keras.Optimizer, variable: Any) -> int | None:
    """The position of `variable` in `known_variables`, or None for anything else."""
    if not isinstance(variable, keras.Variable | tf.Variable):
        return None
    index: int | None = optimizer._trainable_variables_indices.get(optimizer._var_key(variable))
    return index
