"""The side of an optimizer that Keras sees: its methods, its settings and its variables."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import keras
import tensorflow as tf

from tf_mixed import floats
from tf_mixed.compat import keras_models, keras_optimizers, tf_traces
from tf_mixed.fit import guards, hooks, rollback
from tf_mixed.optimizers import saving, stalls
from tf_mixed.optimizers.gradients import Gradient, UnscaleLog, as_tensors, map_present
from tf_mixed.optimizers.scaler import Scaler
from tf_mixed.optimizers.step import Step

_OWN_ATTRIBUTES = frozenset({"name", "built", "inner_optimizer", "learning_rate"})
_IS_TRAINED = "_tf_mixed_trained"  # the attribute of a variable
_RENAMED = {
    "get_scaled_loss": "Keras 3 calls it `scale_loss`.",
    "get_unscaled_gradients": (
        "In Keras 3, `apply` unscales what the tape returned for `scale_loss(loss)`. To see the "
        "gradients first, call `unscale_gradients` and then `apply_unscaled`."
    ),
}


class ScalingOptimizer(keras.optimizers.LossScaleOptimizer):
    """Abstract: a subclass only chooses the scaler and its settings.

    It extends Keras's wrapper because `compile` wraps anything else once more.
    """

    built: bool

    def __init__(
        self,
        inner_optimizer: keras.Optimizer,
        scaler_class: type[Scaler],
        settings: Any,
        name: str | None,
        **kwargs: Any,
    ) -> None:
        _check_inner(inner_optimizer)
        super().__init__(inner_optimizer, settings.initial_scale, name=name, **kwargs)
        # Create the scaler's variables now: Keras calls `scale_loss` before `build`.
        scaler = scaler_class(settings, self._new_variable)
        saving.export_with(self, lambda: [local.variable for local in scaler.local_variables])
        hooks.extend(self, _EXTENSION)
        self._unscale_log = UnscaleLog()
        self._pending: saving.PendingState | None = None
        self._was_traced_unbuilt = False
        self._step = Step(scaler)
        hooks.extend(self, warning_of_stalls(self))
        # Keras has just given this object a `clipnorm` and the like. They would hide the real ones.
        for attribute in list(vars(self)):
            if self._owner_of(attribute) is not None:
                object.__delattr__(self, attribute)

    # The step

    @tf.autograph.experimental.do_not_convert
    def scale_loss(self, loss: Any) -> tf.Tensor:
        """Returns `loss` times the scale, in float32 at least. Call it inside the tape."""
        self._unscale_log.clear()
        loss = floats.widened(tf.convert_to_tensor(loss, dtype_hint=tf.float32))
        return self._step.scale_loss(loss)

    @tf.autograph.experimental.do_not_convert
    def apply(self, grads: Sequence[Any], trainable_variables: Any = None) -> None:
        """Unscales what the tape returned for `scale_loss(loss)`, and applies it if finite."""
        if len(grads) > 0:
            self._unscale_log.check_before_apply(gradients := as_tensors(grads))
            self._take_step(gradients, trainable_variables, are_scaled=True)

    def apply_gradients(self, grads_and_vars: Iterable[tuple[Any, Any]]) -> keras.Variable:
        self.apply(*zip(*grads_and_vars, strict=True))
        return raw_iterations(self.inner_optimizer)

    @tf.autograph.experimental.do_not_convert
    def unscale_gradients(self, grads: Sequence[Any], sources: Any = None) -> list[Any]:
        """Returns the true gradients, to inspect, clip or accumulate before `apply_unscaled`.

        Args:
            grads: What the tape returned for `scale_loss(loss)`.
            sources: What the tape differentiated with respect to: variables or watched tensors.
                By default, the variables that the optimizer was built for.
        """
        if not isinstance(grads, list | tuple):
            raise TypeError(
                "`grads` must be a list of gradients. Write `unscale_gradients([gradient])` for "
                f"a single one. Received: a {type(grads).__name__}"
            )
        gradients = as_tensors(grads)
        self._unscale_log.check_before_unscale(gradients)
        self._note_use_before_build()
        if sources is None:
            known = keras_optimizers.known_variables(self.inner_optimizer)
            sources = known if len(known) == len(gradients) else [None] * len(gradients)
        _check_lengths(gradients, sources)
        unscaled = map_present(
            Gradient.unscaled_tensor, self._step.scaler.unscale(gradients, list(sources))
        )
        if not all(isinstance(source, tf.Tensor) for source in sources):  # not just watched inputs
            self._unscale_log.record(gradients, unscaled)
        return unscaled

    @tf.autograph.experimental.do_not_convert
    def apply_unscaled(self, grads: Sequence[Any], trainable_variables: Any = None) -> None:
        """Like `apply`, for gradients that went through `unscale_gradients`."""
        if len(grads) > 0:
            self._take_step(as_tensors(grads), trainable_variables, are_scaled=False)

    def _take_step(self, gradients: list[Any], variables: Any, are_scaled: bool) -> None:
        inner = self.inner_optimizer
        if variables is None and not inner.built:
            raise ValueError(
                "Gradients came without their variables, and the optimizer is not built. Pass "
                "the variables too, or call `optimizer.build(variables)` first."
            )
        variables = (
            keras_optimizers.known_variables(inner) if variables is None else list(variables)
        )
        _check_lengths(gradients, variables)
        if all(gradient is None for gradient in gradients):
            raise ValueError(
                "No gradients provided for any variable. Compute the loss, and call "
                "`scale_loss`, inside the gradient tape."
            )
        self.build(variables)
        for member in () if self._step.keeps_inner_factor else keras_optimizers.members(inner):
            member.loss_scale_factor = None  # otherwise it would unscale a second time
        self._unscale_log.clear()
        self._step.take(inner, gradients, variables, are_scaled)

    # What users may read

    @property
    def dynamic_scale(self) -> keras.Variable:
        """The scale that multiplies the loss. Under `autocast` it is 1, and the saved one rests."""
        if self._step.scaler.demand.is_waived:
            return keras.Variable(1.0, trainable=False) if tf.executing_eagerly() else tf.ones([])
        return self._step.scaler.variables["dynamic_scale"]

    @property
    def step_counter(self) -> keras.Variable:
        """Applied steps since the scale last grew or a step was skipped."""
        return self._step.scaler.variables["step_counter"]

    @property
    def skipped_steps(self) -> keras.Variable:
        """How many steps were skipped in all."""
        return self._step.scaler.variables["skipped_steps"]

    @property
    def consecutive_skips(self) -> keras.Variable:
        """How many steps were skipped since the last applied one."""
        return self._step.scaler.variables["consecutive_skips"]

    @property
    def last_step_skipped(self) -> tf.Tensor:
        """Whether the last step was skipped, as a boolean tensor."""
        return tf.convert_to_tensor(self.consecutive_skips) > 0

    @property
    def retaken_steps(self) -> int:
        """How many steps `fit` took again, because a delayed scale of `autocast` was stale."""
        retakes = self._step.scale_history.get(saving.RETAKES)
        return 0 if retakes is None else int(retakes.value.numpy()[0])

    # Every other public attribute is a setting of the scaler, or else the inner optimizer's.

    def _owner_of(self, name: str) -> Any:
        if name.startswith("_") or name in _OWN_ATTRIBUTES or "_step" not in vars(self):
            return None
        if name in vars(settings := self._step.scaler.settings):
            return settings
        return self.inner_optimizer if hasattr(self.inner_optimizer, name) else None

    def __getattr__(self, name: str) -> Any:
        if name in _RENAMED:
            raise AttributeError(f"`{name}` is from Keras 2. {_RENAMED[name]}")
        if (owner := self._owner_of(name)) is None:
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return getattr(owner, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self) or (owner := self._owner_of(name)) is None:
            super().__setattr__(name, value)
            if name == "learning_rate" and self._pending:
                self._pending.keep(name)
        elif name == "loss_scale_factor":  # Keras's wrapper sets it on whatever it wraps
            raise ValueError(
                f"{type(self).__name__} takes no `loss_scale_factor` and cannot be wrapped by "
                "another optimizer: gradients would be unscaled twice. Use it on its own, or use "
                "`tf_mixed.FixedLossScaleOptimizer` for a constant scale."
            )
        else:
            setattr(owner, name, value)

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

    # Variables and saving

    def _new_variable(self, name: str, value: tf.Tensor) -> keras.Variable:
        initializer = keras.initializers.Constant(value.numpy())
        variable = self.add_variable(value.shape, initializer, value.dtype.name, name=name)
        saving.track_in_checkpoints(self, name, variable)
        return variable

    @property
    def variables(self) -> list[keras.Variable]:
        self._note_use_before_build()
        return [*self._step.scaler.variables.values(), *self.inner_optimizer.variables]

    def _note_use_before_build(self) -> None:
        self._was_traced_unbuilt |= not (self.built or tf.executing_eagerly())

    def build(self, var_list: Sequence[Any]) -> None:
        if self.built:
            return
        # A second trace doubles the wait for the first step. It is needed only if the first
        # used the optimizer before these variables existed.
        needs_retrace = self._was_traced_unbuilt or tf.distribute.has_strategy()
        scope = contextlib.nullcontext if needs_retrace else tf_traces.without_retracing
        with tf.init_scope(), scope():
            inner = self.inner_optimizer
            if is_new := not inner.built:
                inner.build(list(var_list))
                inner.built = True
            for index, variable in enumerate(inner.variables):
                saving.track_in_checkpoints(self, f"inner_{index}", variable)
            self._step.scaler.build(inner)
            for variable in var_list:
                vars(floats.backend_value(variable))[_IS_TRAINED] = True
            self.built = True
            if pending := self._pending:
                self._pending = None
                with saving.warning_of_mismatch(pending.take_back):
                    pending.current().restore(self._saved(), inner, type(self).__name__)
            if is_new:
                _start_averages_at_weights(inner)

    def finalize_variable_values(self, var_list: Sequence[Any]) -> None:
        # Before any step is applied, the moving averages hold nothing worth copying.
        if self.built and applied_steps(self) > 0:
            self.inner_optimizer.finalize_variable_values(var_list)

    def set_weights(self, weights: Sequence[Any]) -> None:
        """Sets `variables` from their values: all of them, or none if one does not fit."""
        if not self.built:
            raise ValueError(
                "`set_weights()` was called on an optimizer that is not built. Call "
                "`optimizer.build(model.trainable_variables)` first."
            )
        saving.set_all(self.variables, weights)

    def save_own_variables(self, store: Any) -> None:
        if self._pending:
            self._pending.current().write(store)
        else:
            saving.SavedState.of(self._saved(), self.inner_optimizer).write(store)

    def _saved(self) -> dict[str, keras.Variable]:
        return self._step.scaler.variables | self._step.scale_history

    def load_own_variables(self, store: Any) -> None:
        state, inner = saving.SavedState.read(store), self.inner_optimizer
        if self._pending:
            self._pending.take_back()
        self._pending = None
        if state.has_scale_history:
            scale_history_of(self)
        with saving.warning_of_mismatch():
            if self.built or not state.built:
                state.restore(self._saved(), inner, type(self).__name__)
            else:
                self._pending = saving.PendingState(state, self._saved(), inner)
        self._step.scaler.after_loading()

    def get_config(self) -> dict[str, Any]:
        inner = keras.saving.serialize_keras_object(self.inner_optimizer)
        settings = dataclasses.asdict(self._step.scaler.settings)
        return {"name": self.name, "inner_optimizer": inner, **settings}

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> Any:
        inner = keras.saving.deserialize_keras_object(config["inner_optimizer"], custom_objects)
        return cls(**{**config, "inner_optimizer": inner})


def step_of(optimizer: ScalingOptimizer) -> Step:
    """Not a method, which would be public and could hide one of the inner optimizer's."""
    return optimizer._step  # noqa: SLF001


def scale_history_of(optimizer: ScalingOptimizer) -> dict[str, keras.Variable]:
    """It is made when it is first needed, and is not among `variables`, whose length users know."""
    if not (history := step_of(optimizer).scale_history):
        with variable_scope_of(optimizer):
            for name, value in saving.new_scale_history().items():
                history[name] = optimizer._new_variable(name, value)  # noqa: SLF001
    return history


@contextlib.contextmanager
def variable_scope_of(optimizer: ScalingOptimizer) -> Iterator[None]:
    """For making variables that lie where the optimizer's do, at any time."""
    scale = step_of(optimizer).scaler.variables["dynamic_scale"].value
    is_distributed = isinstance(scale, tf.distribute.DistributedValues)
    scope = scale.distribute_strategy.scope() if is_distributed else contextlib.nullcontext()
    with scope, tf.init_scope(), tf_traces.without_retracing():
        yield


def is_trained_by_wrapper(variable: keras.Variable) -> bool:
    return hasattr(variable._value, _IS_TRAINED)  # noqa: SLF001


def wrappers_of(model: keras.Model) -> list[ScalingOptimizer]:
    """Those that take the steps of its train function: its own, and stand-ins for the others."""
    found = (*keras_models.optimizers_of(model), *hooks.stand_ins_of(model))
    return [optimizer for optimizer in found if isinstance(optimizer, ScalingOptimizer)]


def scaling_optimizers_of(model: keras.Model, needed_by: str) -> list[ScalingOptimizer]:
    if found := wrappers_of(model):
        return found
    raise ValueError(
        f"{needed_by} needs `autocast` or one of tf_mixed's optimizers, and the model has "
        f"{type(model.optimizer).__name__}. Compile it with "
        "`optimizer=tf_mixed.AdaptiveLossScaleOptimizer(your_optimizer)`."
    )


def applied_steps(optimizer: ScalingOptimizer) -> int:
    """The number of `apply` calls that were not skipped, those that only accumulate included."""
    return int(raw_iterations(optimizer.inner_optimizer).value.numpy())


def skipped_steps(optimizer: ScalingOptimizer) -> int:
    return int(optimizer.skipped_steps.value.numpy())


def warning_of_stalls(optimizer: ScalingOptimizer) -> hooks.Extension:
    demand = step_of(optimizer).scaler.demand
    return stalls.extension(lambda: (applied_steps(optimizer), skipped_steps(optimizer)), demand)


def skips_of(optimizers: Sequence[ScalingOptimizer]) -> rollback.Skips:
    groups = filter(None, (step_of(optimizer).group for optimizer in optimizers))
    counters = [optimizer.skipped_steps for optimizer in optimizers]
    return rollback.Skips(counters, any(group.passes > 1 for group in groups))


def restore_after_skips(model: keras.Model, function: str = guards.TRAIN) -> None:
    """Has a skipped step leave the model's state as it was."""
    if function == guards.TRAIN and (wrappers := wrappers_of(model)):
        hooks.runner_of(model).skips = skips_of(wrappers)


def has_pending_state(optimizer: keras.Optimizer) -> bool:
    """Whether a state was loaded into it, and waits for its `build`."""
    return isinstance(optimizer, ScalingOptimizer) and optimizer._pending is not None  # noqa: SLF001


def _settle_pending_state(model: keras.Model, _: keras.callbacks.CallbackList) -> None:
    """A scheduler must not start from the rate of a state that then turns out not to fit."""
    is_pending = has_pending_state(optimizer := keras_models.compiled_with(model, "optimizer"))
    if is_pending and model.built and not keras_models.has_own_step(model, "train_step"):
        optimizer.build(model.trainable_variables)


_EXTENSION = hooks.Extension(restore_after_skips, _settle_pending_state)


def _check_lengths(gradients: Sequence[Any], variables: Sequence[Any]) -> None:
    if len(gradients) != len(variables):
        raise ValueError(
            f"Received {len(gradients)} gradients for {len(variables)} variables. Pass one "
            "gradient, or `None`, for each variable."
        )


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
    """Otherwise `SwapEMAWeights` puts zeros into a model whose steps were all skipped so far."""
    if raw_iterations(inner).numpy() > 0:
        return  # they were loaded
    for member in keras_optimizers.members(inner):
        for variable, average in moving_averages(member):
            average.assign(variable)


def raw_iterations(optimizer: keras.Optimizer) -> keras.Variable:
    """The number of `apply` calls, which `iterations` divides by the accumulation steps."""
    return optimizer._iterations  # noqa: SLF001


def moving_averages(optimizer: keras.Optimizer) -> list[tuple[Any, keras.Variable]]:
    """The (variable, average) pairs of an optimizer with `use_ema=True`."""
    averages = getattr(optimizer, "_model_variables_moving_average", [])
    pairs = zip(keras_optimizers.known_variables(optimizer), averages, strict=False)
    return [(variable, average) for variable, average in pairs if average is not None]
