"""The callback that starts the ranks alike."""

from __future__ import annotations

import weakref
from typing import Any

import horovod.tensorflow as raw
import keras
import tensorflow as tf

from tf_mixed import devices, settings
from tf_mixed.compare import probe
from tf_mixed.compat import keras_layers, keras_models
from tf_mixed.horovod import layer_outputs, layer_state, sharing
from tf_mixed.horovod.callbacks import resuming
from tf_mixed.horovod.callbacks.lockstep import CHECK_EVERY, LockstepCallback
from tf_mixed.horovod.team import Team
from tf_mixed.optimizers.base import has_pending_state

_COMPARED: weakref.WeakSet[keras.Model] = weakref.WeakSet()


class BroadcastGlobalVariablesCallback(LockstepCallback):
    """Copies one rank's weights, optimizer state and scales to all, before the first update.

    It then checks that they compute the same, and that their weights stay equal. `fit` has one by
    itself, with the first rank as its root. For other arguments, give one to every rank.

    Args:
        root_rank: The rank whose state is copied.
        device: The device for the broadcast.
        local_variables: Variables to leave as they are, beside those local to the optimizer.
        check_every: The steps between checks of the weights, which also follow the first step and
            every epoch. `None` turns them off.
        process_set: The ranks that get the copy. `root_rank` must be one of them.
    """

    broadcasts = True

    def __init__(
        self,
        root_rank: int,
        device: str = "",
        local_variables: Any = None,
        check_every: int | None = CHECK_EVERY,
        process_set: Any = raw.global_process_set,
    ) -> None:
        super().__init__()
        self.root_rank, self.device, self.team = root_rank, device, Team(process_set)
        self.check_every = check_every and settings.count("check_every", check_every)
        self.local_variables = [v for v in tf.nest.flatten(local_variables) if v is not None]

    def register_local_var(self, var: Any) -> None:
        """Adds to `local_variables`."""
        self.local_variables.append(var)

    def on_train_begin(self, logs: Any = None) -> None:
        if self.team.is_global and not 0 <= self.root_rank < raw.size():
            raise ValueError(f"`root_rank` must be below {raw.size()}. Received: {self.root_rank}")
        if not self.team.is_global and self.root_rank not in (ranks := self.team.process_set.ranks):
            raise ValueError(f"`root_rank` must be one of {ranks}. Received: {self.root_rank}")
        super().on_train_begin(logs)

    def before_first_step(self, batch: Any) -> None:
        """The broadcast waits for the first batch, since some models are built only by one."""
        model, optimizers = self.model, keras_models.optimizers_of(self.model)
        has_state = self._on_any_rank(any(o.built or has_pending_state(o) for o in optimizers))
        needs_state = has_state and not all(o.built for o in optimizers)
        is_built = all(layer.built for layer in keras_layers.all_layers(model))
        if batch is not None and (needs_state or not is_built):
            if model.run_eagerly:
                keras_models.build_symbolically(model, batch)
            else:  # tracing creates every variable and runs nothing
                tf.function(model.train_step, autograph=False).get_concrete_function(batch)
        if self._on_any_rank(batch is None and not is_built):
            return
        # A rank that had to trace has built its optimizer, with state or without.
        if self._on_any_rank(model.optimizer.built) and not model.optimizer.built:
            model.optimizer.build(model.trainable_variables)
        variables = [*model.weights, *sharing.state_of(optimizers, self.team)]
        shared = sharing.shared(variables, optimizers, self.local_variables)
        layer_state.watch(keras_layers.all_layers(model))
        with devices.on(self.device):
            sharing.copy_from(self.root_rank, shared, self.team)
        resuming.follow_draws(model, self.team, self.root_rank)
        if self.check_every and (
            name := self._unlike_preprocessing() or self._unlike_outputs(batch)
        ):
            raise ValueError(
                f"The ranks would train different models: something outside the variables differs "
                f"between them, {name}. {layer_state.ADVICE} If that is "
                "meant, pass the broadcast callback `check_every=None`."
            )

    def _unlike_outputs(self, batch: Any) -> str:
        """This takes an eager pass, so a model that has passed it once is not tried again."""
        model, team = self.model, self._voting
        can_compare = batch is not None and probe.has_call(model) and not self._local()
        each = team.gather((can_compare, model in _COMPARED), "to_compare").values()
        if not all(can for can, _ in each) or all(was_compared for _, was_compared in each):
            return ""
        if not (name := layer_outputs.first_difference(model, batch, team)):
            _COMPARED.add(model)
        return name

    def _on_any_rank(self, condition: bool) -> bool:
        return any(self.team.gather(condition, "condition").values())
