"""Has `autocast` compare itself with float32 while it trains, in `fit` or in a custom loop.

`product_check.py` makes one comparison, and this file says when.
"""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable
from typing import Any, final

import keras
import numpy as np
import tensorflow as tf

from tf_mixed import floats, progress, world
from tf_mixed.autocasting import marking
from tf_mixed.autocasting.check import product_check, product_search
from tf_mixed.autocasting.check.product_search import Fault, Gather
from tf_mixed.autocasting.decisions import ProductId
from tf_mixed.autocasting.weights import storage
from tf_mixed.compare import batches, objectives, probe
from tf_mixed.compare.batches import Batch
from tf_mixed.compare.objectives import Objective, Term
from tf_mixed.compat import keras_layers
from tf_mixed.errors import UserError
from tf_mixed.fit import hooks
from tf_mixed.fit.runner import Client

_FIRST_STEPS, _LONGEST_PAUSE = (0, 64, 512, 2048), 2**14
# A loop of short runs is checked at the start of only so many, and then after so many steps.
_FIRST_RUNS, _STEPS_BETWEEN_RUNS = 4, 512
_ATTRIBUTE = "_tf_mixed_schedule"  # of a model


@final
class Schedule:
    """The checks of one model, since the last call of `autocast`."""

    def __init__(self, model: keras.Layer) -> None:
        self.model, self.checker = model, product_check.Checker(model)
        self.setting = marking.calls_behind(model)
        self.steps = self.due = self._runs = self._latest = 0
        self._weights: np.ndarray | None = None  # some entries, at the latest check
        self._has_given_up = False
        self._said: set[str] = set()

    @classmethod
    def of(cls, model: keras.Layer) -> Schedule:
        known: Schedule | None = vars(model).get(_ATTRIBUTE)
        if known is None or known.setting != marking.calls_behind(model):
            known = vars(model)[_ATTRIBUTE] = cls(model)
        return known

    def begin_run(self, gather: Gather) -> None:
        """Ranks that have run differently so far go on alike."""
        self._runs += 1
        is_due = self._runs <= _FIRST_RUNS or self.steps - self._latest >= _STEPS_BETWEEN_RUNS
        is_due = is_due or self._weights_have_changed()
        layers = keras_layers.all_layers(self.model)
        kept = [(layers.index(layer), n) for layer, n in marking.kept_products(self.model)]
        own = (self.steps, self.steps if is_due else self.due, self._has_given_up, kept)
        steps, dues, given_up, of_ranks = zip(*gather(own), strict=True)
        self.steps, self.due, self._has_given_up = max(steps), min(dues), any(given_up)
        others = {pair for pairs in of_ranks for pair in pairs} - set(kept)
        marking.keep_in_float32([ProductId(layers[i], number) for i, number in others])
        self.checker.gather = gather

    def check_if_due(self, objective: Callable[[], Objective], batch: Batch, infers: bool) -> None:
        if self.steps < self.due or self._has_given_up:
            return
        later = [step for step in _FIRST_STEPS if step > self.steps]
        self.due = later[0] if later else self.steps + min(self.steps, _LONGEST_PAUSE)
        self._latest = self.steps
        try:
            with progress.shown("autocast"):
                probe.build_by(self.model, functools.partial(made := objective(), batch))
                faults = self._check(made, batch, infers)
        except Exception as error:  # the step itself may still run, or will raise a clearer error
            cause = " ".join(str(error).split())[:200]
            self._has_given_up = True
            self._say(
                f"`autocast` could not compare the model with float32 ({type(error).__name__}: "
                f"{cause}), and so cannot tell whether rounding harms it. The check runs the model "
                "eagerly. To do without it, pass `check=False`."
            )
            return
        self._weights = self._some_weights()
        if faults:
            kinds = [(bool(o.products), bool(o.with_tf32), *o.products) for o in faults]
            self._has_given_up = not all(o.products or o.with_tf32 for o in faults)
            self._say(product_check.message(self.model, faults), str(kinds))

    def _check(self, objective: Objective, batch: Batch, infers: bool) -> list[Fault]:
        try:
            return self.checker.check(objective, batch, True, infers)
        except (tf.errors.ResourceExhaustedError, product_search.RunError):
            pass  # the exception holds the tensors, so try again only after it is gone
        return self.checker.check(objective, batch, False, infers)

    def _say(self, message: str, kind: str = "") -> None:
        if kind not in self._said:
            self._said.add(kind)
            warnings.warn(message, stacklevel=2)

    def _some_weights(self) -> np.ndarray:
        values = (tf.reshape(floats.backend_value(w), [-1])[:64] for w in self.model.weights)
        return np.concatenate([[0.0], *(v.numpy() for v in values if v.dtype.is_floating)])

    def _weights_have_changed(self) -> bool:
        old, new = self._weights, self._some_weights()
        if old is None or old.shape != new.shape:
            return True
        return not np.linalg.norm(new - old) <= np.linalg.norm(old) / 2


def autocast_check(model: keras.Layer, compute_loss: Callable[..., Any], *data: Any) -> None:
    """Gives a custom loop the check that `fit` makes under `autocast`. Call it before each step.

    It compares with float32 at the first call and then at growing intervals, and else returns at
    once. Products whose rounding does harm move to float32, and each `tf.function` that runs them
    is then traced anew. It changes nothing else. Under Horovod, every rank must call it.

    Args:
        model: A model or layer under `autocast`.
        compute_loss: Runs the model on `data`, and returns the loss, without a loss scale.
        *data: This step's batch.
    """
    if not tf.executing_eagerly():
        raise UserError("`autocast_check` runs the model eagerly. Call it outside `tf.function`.")
    if not (isinstance(model, keras.Layer) and callable(compute_loss)):
        raise TypeError(
            "Call it as `autocast_check(model, compute_loss, x, y)`, with a function of the batch. "
            f"Received: {type(model).__name__} and {type(compute_loss).__name__}"
        )
    if not marking.wants_check(model):
        return

    def objective(batch: Batch) -> tuple[list[tf.Tensor], list[Term]]:
        losses = [tf.reduce_sum(loss) for loss in tf.nest.flatten(compute_loss(*batch.x))]
        return [], [Term(floats.widened(loss), objectives.weights_of(model)) for loss in losses]

    schedule = Schedule.of(model)
    if not schedule.steps:
        schedule.begin_run(world.gather)
    if schedule.steps >= schedule.due:
        storage.promote_trained(model)
        batch = Batch(keras.tree.map_structure(batches.as_tensor_if_array, data))
        schedule.check_if_due(lambda: objective, batch, infers=False)
    schedule.steps += 1


@final
class _FitClient(Client):
    def __init__(self, model: keras.Model) -> None:
        super().__init__(before_batch=self._before_batch, after_steps=self._count)
        self._model = model
        self._schedule: Schedule | None = None

    def _before_batch(self, data: Any) -> None:
        model = self._model
        if self._schedule is None:
            gathers = (client.gather for client in hooks.clients_of(model))
            self._schedule = Schedule.of(model)
            self._schedule.begin_run(next(filter(None, gathers), product_search.alone))
        if self._schedule.steps >= self._schedule.due and marking.wants_check(model):
            batch = batches.of_step(data)
            objective = functools.partial(objectives.of_training, model)
            self._schedule.check_if_due(objective, batch, probe.has_call(model))

    def _count(self, steps: int, batch: Any) -> None:
        if self._schedule:
            self._schedule.steps += steps


def add_to_fit(model: keras.Model, _: keras.callbacks.CallbackList) -> None:
    if marking.wants_check(model):
        hooks.attach(model, _FitClient(model))
