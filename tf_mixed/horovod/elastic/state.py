"""What an elastic job goes back to when a rank fails, and hands to a rank that joins."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Sequence
from typing import Any

import horovod.tensorflow as raw
import keras
import tensorflow as tf
from horovod.common import elastic
from horovod.common.exceptions import HorovodInternalError

from tf_mixed import floats
from tf_mixed.compat import keras_models
from tf_mixed.horovod import sharing
from tf_mixed.horovod.group import group_of
from tf_mixed.horovod.team import Team, is_elastic
from tf_mixed.optimizers.base import ScalingOptimizer, step_of

# Matches a collective's name, and what Horovod, Gloo and NCCL say of a lost peer.
_LOST_RANK = re.compile(r"Horovod|gloo/transport|nccl[A-Z]")


def run(func: Callable[..., Any]) -> Callable[..., Any]:
    """Decorates `func(state, ...)`, which is then called anew whenever the ranks change.

    Before each call, all ranks get rank 0's `state`: as last committed, if a rank has failed.
    """

    def reset() -> None:
        raw.shutdown()
        raw.init()

    looping: Callable[..., Any] = elastic.run_fn(_detecting_lost_ranks(func), reset)
    return looping


def _detecting_lost_ranks(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def detecting(*args: Any, **kwargs: Any) -> Any:
        try:
            return function(*args, **kwargs)
        except (tf.errors.UnknownError, tf.errors.FailedPreconditionError) as error:
            # The second kind is also how Horovod reports shapes that differ between ranks.
            is_unknown = isinstance(error, tf.errors.UnknownError)
            is_down = "Horovod has not been initialized" in error.message
            if is_elastic() and (is_down or (is_unknown and _LOST_RANK.search(error.message))):
                raise HorovodInternalError(error) from error
            raise

    return detecting


class TensorFlowState(elastic.ObjectState):
    """Variables and Python values, with `commit()`, `restore()` and `sync()`.

    Args:
        variables: Keras's or TensorFlow's.
        session: Must be None. It is TensorFlow 1's.
        **kwargs: Values such as `epoch=0`, which become attributes.
    """

    def __init__(
        self, variables: Sequence[Any] | None = None, session: None = None, **kwargs: Any
    ) -> None:
        if variables is None or session is not None:
            raise ValueError("`TensorFlowState` needs a list of `variables`, and no `session`.")
        self.variables = list(variables)
        super().__init__(raw.broadcast_object, raw.rank, **kwargs)
        self.save()

    def _kept(self) -> list[Any]:
        return self.variables

    def _shared(self) -> list[Any]:
        return self.variables

    def save(self) -> None:
        """Remembers the present values, on the host."""
        with tf.device("CPU:0"):
            self._values = [(v, tf.identity(floats.backend_value(v))) for v in self._kept()]
        super().save()

    def restore(self) -> None:
        """Goes back to the values last saved."""
        for variable, value in self._values:
            variable.assign(value)
        super().restore()

    @_detecting_lost_ranks
    def sync(self) -> None:
        """Gives every rank the present values of rank 0, and saves them."""
        sharing.copy_from(0, self._shared(), Team())
        self.save()
        super().sync()


class KerasState(TensorFlowState):
    """A model, its optimizers with their scales and counts of skips, and Python values.

    Args:
        model: A built model.
        optimizer: By default, the one that `model` was compiled with. It is built if it is not.
        **kwargs: Values such as `epoch=0`, which become attributes.
    """

    def __init__(
        self, model: keras.Model, optimizer: keras.Optimizer | None = None, **kwargs: Any
    ) -> None:
        if not model.built:
            raise ValueError(
                "`KerasState` needs a built model, so that a rank that joins has variables to "
                "fill. Call `model.build(input_shape)`, or call the model on a batch."
            )
        self.model = model
        self.optimizer = optimizer or keras_models.compiled_with(model, "optimizer")
        if self.optimizer is None:
            raise ValueError("`KerasState` needs an `optimizer`, or a model that is compiled.")
        if not self.optimizer.built:
            self.optimizer.build(model.trainable_variables)
        super().__init__([], **kwargs)

    def _optimizers(self) -> list[keras.Optimizer]:
        return list(
            {id(o): o for o in (self.optimizer, *keras_models.optimizers_of(self.model))}.values()
        )

    def _kept(self) -> list[Any]:
        return [*self.model.variables, *sharing.state_of(self._optimizers())]

    def _shared(self) -> list[Any]:
        state = sharing.state_of(optimizers := self._optimizers(), Team())
        return sharing.shared([*self.model.variables, *state], optimizers)

    def reset(self) -> None:
        """Drops what an unfinished step or window has left behind, which a new rank lacks."""
        for optimizer in self._optimizers():
            if isinstance(optimizer, ScalingOptimizer):
                for variable in step_of(optimizer).scaler.local_variables:
                    variable.read_and_reset()
            if (group := group_of(optimizer)) and group.accumulator:
                group.accumulator.discard()

    def restore(self) -> None:
        self.reset()
        super().restore()

    def sync(self) -> None:
        self.reset()
        super().sync()


TensorFlowKerasState = KerasState
