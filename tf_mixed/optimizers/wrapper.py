"""An optimizer that stands in for another: its settings, its variables and their saving."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from tf_mixed import internals
from tf_mixed.optimizers import saving
from tf_mixed.optimizers.update import members

_OWN_ATTRIBUTES = frozenset({"name", "built", "inner_optimizer", "learning_rate"})
_RENAMED = {
    "get_scaled_loss": "Keras 3 calls it `scale_loss`.",
    "get_unscaled_gradients": (
        "In Keras 3, `apply` unscales what the tape returned for `scale_loss(loss)`. To see the "
        "gradients first, call `unscale_gradients` and then `apply_unscaled`."
    ),
}


class Wrapper(keras.optimizers.LossScaleOptimizer):
    """Abstract. It extends Keras's wrapper because `compile` wraps anything else once more."""

    built: bool

    def __init__(self, inner_optimizer: keras.Optimizer, **kwargs: Any) -> None:
        _check_inner(inner_optimizer)
        super().__init__(inner_optimizer, **kwargs)
        # Keras has just given this object a `clipnorm` and the like. They would hide the real ones.
        for name in set(vars(self)) & set(dir(inner_optimizer)):
            if self._belongs_to_inner(name):
                object.__delattr__(self, name)
        self._own: dict[str, keras.Variable] = {}
        self._unloaded: saving.SavedState | None = None
        self._forwards = True

    def _belongs_to_inner(self, name: str) -> bool:
        return not name.startswith("_") and name not in _OWN_ATTRIBUTES

    def __getattr__(self, name: str) -> Any:
        if name in _RENAMED:
            raise AttributeError(f"`{name}` is from Keras 2. {_RENAMED[name]}")
        if name.startswith("_") or "_forwards" not in vars(self):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return getattr(self.inner_optimizer, name)

    def __setattr__(self, name: str, value: Any) -> None:
        forwards = "_forwards" in vars(self) and name not in vars(self)
        if not (forwards and self._belongs_to_inner(name) and hasattr(self.inner_optimizer, name)):
            super().__setattr__(name, value)
        elif name == "loss_scale_factor":  # Keras's wrapper sets it on whatever it wraps
            raise ValueError(
                f"{type(self).__name__} takes no `loss_scale_factor` and cannot be wrapped by "
                "another optimizer: gradients would be unscaled twice. Use it on its own, or use "
                "`tf_mixed.FixedLossScaleOptimizer` for a constant scale."
            )
        else:
            setattr(self.inner_optimizer, name, value)

    def __dir__(self) -> list[str]:
        # Keras saves and loads each optimizer that `dir` reveals on its own. That would store the
        # moments twice, and load them even from a state that `load_own_variables` has refused.
        return [name for name in super().__dir__() if name != "inner_optimizer"]

    def exclude_from_weight_decay(self, var_list: Any = None, var_names: Any = None) -> None:
        self.inner_optimizer.exclude_from_weight_decay(var_list, var_names)

    def update_step(self, gradient: Any, variable: Any, learning_rate: Any) -> Any:
        return self.inner_optimizer.update_step(gradient, variable, learning_rate)

    def stateless_apply(self, *args: Any, **kwargs: Any) -> Any:
        return self.inner_optimizer.stateless_apply(*args, **kwargs)

    def _add_own(self, name: str, value: tf.Tensor) -> keras.Variable:
        initializer = keras.initializers.Constant(value.numpy())
        variable = self.add_variable(value.shape, initializer, value.dtype.name, name=name)
        internals.track_in_checkpoints(self, name, variable)
        self._own[name] = variable
        return variable

    @property
    def variables(self) -> list[keras.Variable]:
        return [*self._own.values(), *self.inner_optimizer.variables]

    def build(self, var_list: Sequence[Any]) -> None:
        if self.built:
            return
        with tf.init_scope():
            inner = self.inner_optimizer
            if not inner.built:
                inner.build(list(var_list))
                inner.built = True
                _start_averages_at_weights(inner)
            for index, variable in enumerate(inner.variables):
                internals.track_in_checkpoints(self, f"inner_{index}", variable)
            self._build_own(len(internals.known_variables(inner)))
            self.built = True
            if self._unloaded is not None:
                self._load(self._unloaded)

    def _build_own(self, variable_count: int) -> None:
        """Creates the variables whose size depends on the model."""

    def finalize_variable_values(self, var_list: Sequence[Any]) -> None:
        # Before any step is applied, the moving averages hold nothing worth copying.
        if self.built and int(internals.raw_iterations(self.inner_optimizer).numpy()) > 0:
            self.inner_optimizer.finalize_variable_values(var_list)

    def set_weights(self, weights: Sequence[Any]) -> None:
        """Sets `variables` from their values: all of them, or none if one does not fit."""
        if not self.built:
            raise ValueError(
                "`set_weights()` was called on an optimizer that is not built. Call "
                "`optimizer.build(model.trainable_variables)` first."
            )
        try:
            pairs = saving.checked_pairs(self.variables, weights)
        except saving.MismatchError as error:
            raise ValueError(
                f"The list given to `set_weights()` does not fit: {error}. Pass the values of "
                "`variables` from an optimizer of the same kind, built for the same model."
            ) from None
        for variable, value in pairs:
            variable.assign(value)

    def save_own_variables(self, store: Any) -> None:
        (self._unloaded or saving.SavedState.of(self._own, self.inner_optimizer)).write(store)

    def load_own_variables(self, store: Any) -> None:
        state = saving.SavedState.read(store)
        if self.built or not state.built:
            self._load(state)
        else:
            self._unloaded = state  # `build` has yet to create the variables for it

    def _load(self, state: saving.SavedState) -> None:
        self._unloaded = None
        try:
            pairs = state.assignments(self._own, self.inner_optimizer)
        except saving.MismatchError as error:
            # Not an error, as in Keras: weights are often loaded for another optimizer on purpose.
            warnings.warn(
                f"The saved optimizer state does not fit: {error}. None of it was loaded. To "
                "resume training, use the same inner optimizer and the same trainable layers.",
                stacklevel=2,
            )
            return
        for variable, value in pairs:
            variable.assign(value)
        if unused := sorted(set(state.own) - set(self._own)):
            warnings.warn(
                f"The saved optimizer state also holds {unused}, for which "
                f"{type(self).__name__} has no use. The rest was loaded.",
                stacklevel=2,
            )

    def get_config(self) -> dict[str, Any]:
        inner = keras.saving.serialize_keras_object(self.inner_optimizer)
        return {"name": self.name, "inner_optimizer": inner}

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> Any:
        inner = keras.saving.deserialize_keras_object(config["inner_optimizer"], custom_objects)
        return cls(**{**config, "inner_optimizer": inner})


def _check_inner(inner: Any) -> None:
    if isinstance(inner, keras.optimizers.LossScaleOptimizer):
        raise ValueError(
            f"`inner_optimizer` is a {type(inner).__name__}, so gradients would be unscaled "
            "twice. Pass its `.inner_optimizer` instead."
        )
    if not isinstance(inner, keras.Optimizer):
        raise TypeError(
            "`inner_optimizer` must be an instance of a Keras 3 optimizer, such as "
            f"`keras.optimizers.Adam()`. Received: inner_optimizer={inner!r}"
        )


def _start_averages_at_weights(inner: keras.Optimizer) -> None:
    """Else `SwapEMAWeights` puts zeros into a model whose steps were all skipped so far."""
    if internals.raw_iterations(inner).numpy() > 0:
        return  # a checkpoint has just restored them
    for member in members(inner):
        for variable, average in internals.moving_averages(member):
            average.assign(variable)
