"""What all scalers share: the outer scale, its counters, and what is observed of the loss.

To add a scaler, implement `Scaler.outer_rule`, and hand its class to a `ScalingOptimizer`.
`fixed.py` does both in one short file. `per_layer/` adds variables and observations.
"""

from __future__ import annotations

import abc
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from tf_mixed import finite, floats
from tf_mixed.compat import keras_optimizers, tf_xla
from tf_mixed.optimizers import demand, groups
from tf_mixed.optimizers.gradients import Gradient, Gradients
from tf_mixed.optimizers.groups import LocalVariable
from tf_mixed.optimizers.outer_rule import Evidence, OuterRule, OuterState
from tf_mixed.optimizers.update import UpdateOutcome

# Replicas take the maximum of these, so the worst is the highest. 0 means that no loss was scaled.
FINITE_LOSS, INFINITE_LOSS, NAN_LOSS = 1.0, 2.0, 3.0

NewVariable = Callable[[str, tf.Tensor], keras.Variable]  # takes its name and its first value


class LossObservation(NamedTuple):
    """A scaler may have a kind of its own: any nest of float32 tensors without NaNs.

    Replicas combine observations by their maximum, so 0 must mean that nothing was measured.
    """

    loss: tf.Tensor  # FINITE_LOSS, INFINITE_LOSS or NAN_LOSS


class Scaler(abc.ABC):
    """In a step, its methods are called in the order in which they stand here.

    Attributes:
        settings: A dataclass with an `initial_scale`. Its fields are attributes of the optimizer,
            and its config.
        variables: All that is saved, by name. Names and order are part of the saved format.
        local_variables: All that is not.
        demand: While that needs no scale, the loss gets none, and the saved one rests.
    """

    presumes_demand = True

    def __init__(self, settings: Any, new_variable: NewVariable) -> None:
        self.settings, self._new_variable = settings, new_variable
        self.variables: dict[str, keras.Variable] = {}
        with tf.init_scope():
            for name, value in OuterState.initial(settings.initial_scale)._asdict().items():
                self.add_variable(name, value)
        self.local_variables: list[LocalVariable] = []
        self._scale_in_use, self._loss = self.add_local_variable(), self.add_local_variable()
        self.has_scaled_a_loss, self.demand = False, demand.Demand(self.presumes_demand)
        self._warnings: set[str] = set()

    def build(self, inner: keras.Optimizer) -> None:  # noqa: B027
        """Creates the variables whose size depends on the model. `inner` is built."""

    def after_loading(self) -> None:  # noqa: B027
        """Its variables have been given saved values."""

    def scale_loss(self, loss: tf.Tensor) -> tf.Tensor:
        if groups.in_replica():
            self.demand.note_loss()
        scale = self.outer_scale()
        self.has_scaled_a_loss = True
        if groups.in_replica():
            self._scale_in_use.write(scale)
            # Judge only a step's first loss. A later one, such as a gradient penalty, may hold an
            # overflow of a scaled gradient.
            bad = tf.where(tf.reduce_any(tf.math.is_nan(loss)), NAN_LOSS, INFINITE_LOSS)
            verdict = tf.where(finite.is_all_finite(loss), FINITE_LOSS, bad)
            earlier = self._loss.read()
            self._loss.write(tf.where(earlier > 0, earlier, verdict))
        return floats.times(loss, scale)

    def unscale(self, raw: list[Any], sources: list[Any]) -> Gradients:
        """What a tape returned for `sources`, each with the factor that makes it true."""
        factor = 1 / self.scale_to_undo(sources)
        # The "gradient" of a float8 scale variable is its new value, and was never scaled.
        return [
            None
            if g is None
            else Gradient(g, None if keras_optimizers.is_overwritten(source) else factor)
            for g, source in zip(raw, sources, strict=True)
        ]

    def take_observation(self) -> Any:
        """What this replica has seen since the last step, which it then forgets."""
        self.demand.end_step()
        return LossObservation(self._loss.read_and_reset())

    def allows(self, observation: Any) -> tf.Tensor | bool:
        """Whether finite gradients may be applied, given what all replicas have seen."""
        return not self.demand.was_misjudged

    def update(self, observation: Any, outcome: UpdateOutcome) -> None:
        """Moves the outer scale and the counters. A scaler with more to move calls this too."""
        loss_is_finite = observation.loss <= FINITE_LOSS
        evidence = Evidence(loss_is_finite=loss_is_finite, **outcome._asdict())
        rule, state = self.outer_rule(), self.outer_state()
        if self.demand.is_needed:
            following = rule.next_state(state, evidence)._asdict()
        else:
            following = rule.next_counts(state, outcome.applied)
        # Compute the state as two vectors. Otherwise XLA launches two kernels for each value.
        for dtype in dict.fromkeys(value.dtype for value in following.values()):
            values = {name: v for name, v in following.items() if v.dtype == dtype}
            vector = tf_xla.optimization_barrier(tf.stack(list(values.values())))
            for name, value in zip(values, tf.unstack(vector), strict=True):
                # The maximum changes nothing, but has the slices share one kernel.
                self.variables[name].assign(tf.maximum(value, 0))

    @abc.abstractmethod
    def outer_rule(self) -> OuterRule:
        """How the outer scale moves."""

    # What follows serves the methods above.

    def add_variable(self, name: str, value: tf.Tensor) -> keras.Variable:
        self.variables[name] = self._new_variable(name, value)
        return self.variables[name]

    def add_local_variable(self, *shape: int) -> LocalVariable:
        self.local_variables.append(LocalVariable(*shape))
        return self.local_variables[-1]

    def outer_scale(self) -> tf.Tensor:
        """What the next loss will be multiplied by."""
        is_needed = self.demand.is_needed
        return tf.convert_to_tensor(self.variables["dynamic_scale"] if is_needed else 1.0)

    def scale_to_undo(self, sources: list[Any]) -> tf.Tensor:
        """What the last loss was multiplied by."""
        if not self.has_scaled_a_loss:
            self.demand.note_unscaled_loss(sources)
            self._warn_of_missing_scale_loss()
        scale = self.outer_scale()
        if not groups.in_replica():
            return scale
        # The scale may have moved since `scale_loss`, if one backward pass is applied in parts.
        in_use = self._scale_in_use.read()
        return tf.where(in_use > 0, in_use, scale)

    def outer_state(self) -> OuterState:
        return OuterState(*(tf.convert_to_tensor(self.variables[n]) for n in OuterState._fields))

    def _warn_of_missing_scale_loss(self) -> None:
        if self.demand.is_needed:
            self.warn_once(
                "Gradients are being unscaled, but `scale_loss` was never called, so every step "
                "will be far too small. In your `train_step`, differentiate "
                "`optimizer.scale_loss(loss)`, called inside the tape."
            )
        elif demand.computes_in_float16():
            self.warn_once(
                "This step computes in float16 but never calls `scale_loss`, so small "
                "gradients will underflow. Differentiate `optimizer.scale_loss(loss)`."
            )

    def warn_once(self, message: str) -> None:
        if message not in self._warnings:
            self._warnings.add(message)
            warnings.warn(message, stacklevel=3)
