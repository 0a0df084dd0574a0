"""Has a model's plain optimizers take their steps through wrappers that the user never sees.

So they skip bad steps, and can refuse one. The model keeps its own objects.
"""

from __future__ import annotations

import contextlib
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, cast, final

import keras
import tensorflow as tf

from tf_mixed import scopes
from tf_mixed.compat import keras_layers, keras_models, keras_optimizers, tf_traces
from tf_mixed.fit import hooks
from tf_mixed.optimizers.base import (
    restore_after_skips,
    scale_history_of,
    step_of,
    warning_of_stalls,
)
from tf_mixed.optimizers.on_demand import OnDemandLossScaleOptimizer

_STAND_IN = "_tf_mixed_stand_in"  # the attribute of an optimizer


@final
class _StandIn:
    """It hides the wrapper from Keras, which would save any optimizer that another one holds."""

    def __init__(self, own: keras.Optimizer) -> None:
        self._own, inner = own, keras_optimizers.innermost(own)
        with scopes.patched(inner, "loss_scale_factor", None):
            self.wrapper = OnDemandLossScaleOptimizer(inner)
        self.start = _settings(own)
        step_of(self.wrapper).keeps_inner_factor = True
        hooks.extend(own, warning_of_stalls(self.wrapper))

    @contextlib.contextmanager
    def in_place(self) -> Iterator[None]:
        own = self._own
        with (
            scopes.shadowed(own, "scale_loss", self._scale_loss),
            scopes.shadowed(own, "apply", self._apply),
        ):
            yield

    @tf.autograph.experimental.do_not_convert
    def _scale_loss(self, loss: Any) -> Any:
        """A bare optimizer keeps its own `loss_scale_factor`, and takes it off itself."""
        inner = self.wrapper.inner_optimizer
        return self.wrapper.scale_loss(type(inner).scale_loss(inner, loss))

    @tf.autograph.experimental.do_not_convert
    def _apply(self, grads: Sequence[Any], trainable_variables: Any = None, **others: Any) -> Any:
        own = self._own
        if others:  # a subclass's own arguments, which no wrapper could hand on
            return type(own).apply(own, grads, trainable_variables, **others)
        if trainable_variables is not None and len(grads) > 0 and not own.built:
            trainable_variables = list(trainable_variables)
            with keras.name_scope(own.name, caller=own):
                if own is not self.wrapper.inner_optimizer:  # it has variables of its own to save
                    own.build(trainable_variables)
                self.wrapper.build(trainable_variables)
        return self.wrapper.apply(grads, trainable_variables)


@final
class _OfModel:
    """Those of one train function, as `fit.runner.StandIns` describes them."""

    def __init__(self, model: keras.Model) -> None:
        self._members = [_stand_in(model, own) for own in _plain_optimizers(model)]
        self.wrappers: Sequence[keras.Optimizer] = [member.wrapper for member in self._members]

    @contextlib.contextmanager
    def in_place(self) -> Iterator[None]:
        # A `train_step` that is a `tf.function` may have been traced without them.
        with contextlib.ExitStack() as stack, tf_traces.traced_as(_STAND_IN):
            for member in self._members:
                stack.enter_context(member.in_place())
            yield


def _stand_in(model: keras.Model, own: keras.Optimizer) -> _StandIn:
    if _STAND_IN not in vars(own):
        with tf.init_scope(), scope_of(model):
            vars(own)[_STAND_IN] = _StandIn(own)
    return cast("_StandIn", vars(own)[_STAND_IN])


def state_of(own: keras.Optimizer) -> dict[str, keras.Variable]:
    """The variables of its stand-in, if it has one."""
    step = step_of(vars(own)[_STAND_IN].wrapper) if _STAND_IN in vars(own) else None
    return step.scaler.variables | step.scale_history if step else {}


def start_of(own: keras.Optimizer) -> str:
    """Its class and settings as its run began, before any callback had changed the rate."""
    return str(vars(own)[_STAND_IN].start) if _STAND_IN in vars(own) else _settings(own)


def _settings(own: keras.Optimizer) -> str:
    members = dict.fromkeys([own, keras_optimizers.innermost(own)])
    try:
        config = keras.saving.serialize_keras_object(keras_optimizers.innermost(own).get_config())
    except NotImplementedError:  # a schedule of the user's own may have none
        config = {}
    return json.dumps([[type(x).__name__ for x in members], config | {"name": ""}], default=str)


def restore(
    model: keras.Model, own: keras.Optimizer, start: str, values: Mapping[str, Any]
) -> None:
    if any(own is plain for plain in _plain_optimizers(model)):
        (stand_in := _stand_in(model, own)).start = start
        scale_history_of(stand_in.wrapper)
        for name, variable in state_of(own).items():
            if name in values:
                variable.assign(values[name])


def _plain_optimizers(model: keras.Model) -> list[keras.Optimizer]:
    layers, is_own = keras_layers.all_layers(model), keras_models.has_own_step(model, "train_step")
    found = keras_models.optimizers_in_step(model)
    # Keras's wrapper keeps its job beside float16 layers, or where a step may read its scale.
    stock = keras.optimizers.LossScaleOptimizer
    is_idle = not is_own and all(layer.compute_dtype != "float16" for layer in layers)
    return [x for x in found if not isinstance(x, stock) or (is_idle and type(x) is stock)]


def scope_of(model: keras.Model) -> contextlib.AbstractContextManager[object]:
    strategy = model.distribute_strategy
    is_current = strategy is tf.distribute.get_strategy()
    return contextlib.nullcontext() if is_current else strategy.scope()


def attach(model: keras.Model) -> None:
    """Call it whenever the model has made its train function."""
    if (runner := hooks.runner_of(model)).stand_ins is None:
        runner.stand_ins, runner.skips = _OfModel(model), None
        restore_after_skips(model)
