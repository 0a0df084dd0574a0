"""The only wrapper of `model.train_function`, and the only loop over steps.

Its clients are callbacks that need more than Keras's events: to see a step's batch, to end an
epoch, or to add logs that all other callbacks see. The runner acts around Keras's traced step, so
no client has that traced again.
"""

from __future__ import annotations

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import keras
import tensorflow as tf

from tf_mixed.compat import tf_traces
from tf_mixed.fit import graph_loop, rollback
from tf_mixed.fit.guards import Guard
from tf_mixed.fit.rollback import StepFunction
from tf_mixed.graph import effects

TrainFunction = Callable[[Iterator[Any]], Any]  # runs `steps_per_execution` steps, returns logs


def _nothing(*_: Any) -> None:
    pass


@dataclass
class Client:
    """What a callback asks of the runner during one `fit`, in the order in which it happens.

    Every client gets each event before any gets the next, so their own order does not matter.
    """

    batches_to_drop: Callable[[], int] = lambda: 0  # an earlier `fit` has trained on them
    needs_batches: Callable[[], bool] = lambda: False  # in `after_steps`, for the next steps
    # Reads the data in the runner's place, and returns None to end the epoch. One client at most.
    next_batch: Callable[[Iterator[Any]], Any] | None = None
    before_steps: Callable[[], None] = _nothing
    skips_to_roll_back: rollback.Skips | None = None
    # Variables whose first entries come with the logs, so that the device is not asked for them.
    watched: Sequence[keras.Variable] = ()
    readings: list[float] = field(default_factory=list)  # the runner puts those entries here
    after_steps: Callable[[int, Any], None] = _nothing  # gets their number, and the batch or None
    logs: Callable[[bool], dict[str, float]] = lambda is_epoch_end: {}
    trained_nothing: Callable[[], bool] = lambda: False  # is asked when an epoch ends
    # If it keeps ranks in lockstep: from a value to that of each rank, for the other clients' use.
    gather: Callable[[Any], list[Any]] | None = None
    optimizers: Sequence[keras.Optimizer] = ()  # it is of no use once the model has others


class Attempts(Protocol):
    """Takes the place of Keras's step, with steps that may be refused and then change nothing."""

    def __call__(self) -> Iterator[StepFunction]:
        """The steps to take on one batch. Each is asked for once the one before it was refused."""

    def was_refused(self) -> tf.Tensor | None:
        """Call it in the graph that has just called one of them. None if that cannot be refused."""


class StandIns(Protocol):
    """Optimizers that take the steps of the model's own."""

    wrappers: Sequence[keras.Optimizer]

    def in_place(self) -> contextlib.AbstractContextManager[None]:
        """Goes around all steps, and so around their traces."""


class _Program(NamedTuple):
    """All that is done for one batch in one call of TensorFlow."""

    step: StepFunction
    restores_metrics: bool | None  # None without a rollback of skipped steps
    watched: tuple[int, ...]


class Runner:
    """Stands in for one model's train function. `hooks.py` adds and removes its clients.

    Attributes:
        attempts: Serves every `fit` and `train_on_batch`, with clients or without.
        stand_ins: So do these.
        guard: So does this. With `steps_per_execution`, it may see only each first batch.
        skips: Are rolled back, unless a client has its own.
        is_split: Whether `function` leaves XLA for its collectives.
        is_users: Whether Keras did not make `function`. Its Python must then run in every step.
        missing_vote_warning: Is issued if a dataset is trained on and no client has `next_batch`.
    """

    def __init__(self, model: keras.Model) -> None:
        self.model = model
        self.clients: list[Client] = []
        self.history: Any = None  # `model.history` as they found it. Each run makes a new one.
        self.attempts: Attempts | None = None
        self.stand_ins: StandIns | None = None
        self.guard: Guard | None = None
        self.skips: rollback.Skips | None = None
        self.is_split, self.missing_vote_warning = False, ""
        self._step_logs: Any = None  # as the last step returned them
        self._logs: dict[str, Any] | None = None  # with those of the clients
        self.wrap(model.train_function)

    def wrap(self, function: TrainFunction) -> None:
        self.function = function
        is_of_keras = getattr(function, "__module__", "").startswith("keras.")
        self.is_users = not is_of_keras or hasattr(function, "__wrapped__")
        self._plain: StepFunction = lambda x: function(x if isinstance(x, Iterator) else iter([x]))
        self._programs: dict[_Program, StepFunction] = {}  # they serve every later `fit`
        self._graph_loop = functools.cache(graph_loop.over)

    @property
    def is_traced(self) -> bool:
        return not (self.is_users or self.model.run_eagerly or tf.config.functions_run_eagerly())

    def __call__(self, iterator: Iterator[Any]) -> Any:
        with self.stand_ins.in_place() if self.stand_ins else contextlib.nullcontext():
            return self._execute(iterator)

    def _execute(self, iterator: Iterator[Any]) -> Any:
        model, clients = self.model, self.clients
        is_dataset = isinstance(iterator, tf.data.Iterator | tf.distribute.DistributedIterator)
        next_batch = next((client.next_batch for client in clients if client.next_batch), None)
        if self.missing_vote_warning and is_dataset and not next_batch:
            warning, self.missing_vote_warning = self.missing_vote_warning, ""
            warnings.warn(warning, stacklevel=2)
        has_own_step = bool(self.attempts or self.guard or self.skips) and tf.executing_eagerly()
        if not (clients or has_own_step):
            return self.function(iterator)

        count = model.steps_per_execution
        dropped = min(count, max((client.batches_to_drop() for client in clients), default=0))
        for _ in range(dropped):
            next(iterator)
        shows_batches = any(client.needs_batches() for client in clients)
        loops_in_graph = count > 1 and is_dataset and self.is_traced
        has_own_step = has_own_step or any(c.skips_to_roll_back or c.watched for c in clients)
        acts_between_steps = next_batch or dropped or shows_batches
        if dropped == count:
            self._step_logs = None
        elif self.is_users and model.built and not (acts_between_steps or self.guard):
            self._run(lambda: self._take(iterator), count)  # it may read any number of batches
        elif acts_between_steps or (has_own_step and not loops_in_graph):
            self._loop_in_python(iterator, next_batch, count - dropped, shows_batches)
        elif has_own_step:
            with self._guarded(first := next(iterator), count):
                self._run(lambda: self._loop_in_graph(first, iterator), count)
        else:  # Keras's own loop will do
            self._run(lambda: self.function(iterator), count)
        if not clients:
            return self._step_logs
        self._logs = {**(self._step_logs or {}), **self._client_logs(is_epoch_end=False)}
        return self._logs

    def _run(self, steps: Callable[[], Any], count: int, batch: Any = None) -> None:
        for client in self.clients:
            client.before_steps()
        self._step_logs = steps()
        for client in self.clients:
            client.after_steps(count, batch)

    def _loop_in_python(
        self, iterator: Iterator[Any], next_batch: Any, count: int, shows_batches: bool
    ) -> None:
        for done in range(count):
            batch = next_batch(iterator) if next_batch else next(iterator, None)
            if batch is None and not done:
                raise StopIteration  # as Keras's own function does at the end of the data
            if batch is None:
                break
            with self._guarded(batch, 1):
                self._run(functools.partial(self._take, batch), 1, batch if shows_batches else None)
            if self.clients and self.model.stop_training:
                break

    def _guarded(self, batch: Any, steps: int) -> contextlib.AbstractContextManager[None]:
        return self.guard.around(batch, steps) if self.guard else contextlib.nullcontext()

    def _take(self, batch: Any) -> Any:
        programs = self._attempts()
        logs, status = (first := next(programs))(batch)
        if not self._read(status):
            return logs
        traced = first.get_concrete_function(batch)  # type: ignore[attr-defined]
        (spec,), _ = traced.structured_input_signature
        # A random op counts its draws in its kernel, so a retake would shift all later ones.
        draws = any(map(effects.is_random, effects.with_effects(traced.graph.get_operations())))
        again = (traced if x is first and not draws else _traced_for(spec, x) for x in programs)
        return self._retake(again, batch)

    def _retake(self, programs: Iterator[StepFunction], batch: Any) -> Any:
        while True:
            logs, status = next(programs)(batch)
            if not self._read(status):
                return logs

    def _read(self, status: tf.Tensor | None) -> bool:
        """Hands the clients their readings, and says whether the step was refused."""
        if status is None or not tf.executing_eagerly():
            return False
        is_refused, *values = status.numpy().tolist()
        for client in self.clients:
            client.readings[:], values = (
                values[: len(client.watched)],
                values[len(client.watched) :],
            )
        return bool(is_refused)

    def _loop_in_graph(self, batch: Any, iterator: Any) -> Any:
        """It returns to Python only for a step that was refused."""
        left = self.model.steps_per_execution
        while batch is not None:
            loop = self._graph_loop(program := next(programs := self._attempts()))
            if self.guard:  # the loop's trace may lack the size by which products are chosen
                program.get_concrete_function(batch)  # type: ignore[attr-defined]
            done, (logs, status), batch = loop(batch, iterator, tf.constant(left))
            if not self._read(status):
                break
            again = (_traced_for(iterator.element_spec, program) for program in programs)
            logs, left = self._retake(again, batch), left - int(done)
            batch = next(iterator, None) if left else None
        return logs

    def _attempts(self) -> Iterator[StepFunction]:
        """The programs to call on one batch. Each returns the logs and a status."""
        skips = next(filter(None, (c.skips_to_roll_back for c in self.clients)), self.skips)
        watched = [variable for client in self.clients for variable in client.watched]
        attempts = self.attempts if tf.executing_eagerly() and self.is_traced else None
        for step in attempts() if attempts else [self._plain]:
            key = _Program(step, skips and skips.restores_metrics, tuple(map(id, watched)))
            if key not in self._programs:
                whole = rollback.around(step, self.model, skips) if skips else step
                is_bare = not self.is_traced or not (attempts or skips or watched)
                program = functools.partial(_with_status, whole, attempts, watched)
                self._programs[key] = program if is_bare else tf_traces.Repeated(program)
            yield self._programs[key]

    def _client_logs(self, is_epoch_end: bool) -> dict[str, float]:
        each = (client.logs(is_epoch_end) for client in self.clients)
        return {name: value for logs in each for name, value in logs.items()}

    def epoch_logs(self, logs: Any, original: Callable[[Any], Any]) -> Any:
        """An epoch's logs, from those of its last step. `original` is Keras's way to get them."""
        if logs is not self._logs:  # they are those of `evaluate`
            return original(logs)
        logs = original(self._step_logs or {})
        if any(client.trained_nothing() for client in self.clients):
            # A mean of no values is 0, which `ModelCheckpoint` would take for the best loss.
            logs = dict.fromkeys(logs, float("nan"))
        return {**logs, **self._client_logs(is_epoch_end=True)}


def _with_status(
    step: StepFunction, attempts: Attempts | None, watched: Sequence[keras.Variable], batch: Any
) -> tuple[Any, tf.Tensor | None]:
    """The logs, and one vector: whether the step was refused, and then the watched entries."""
    logs = step(batch)
    is_refused = attempts.was_refused() if attempts else None
    if is_refused is None and not watched:
        return logs, None
    entries = [tf.reshape(variable.value, [-1])[0] for variable in watched]
    entries = [False if is_refused is None else is_refused, *entries]
    return logs, tf.stack([tf.cast(entry, tf.float64) for entry in entries])


def _traced_for(spec: Any, program: Any) -> Any:
    """A retake must know no more of a batch's shape than the first attempt did.

    Keras weighs each output's logged loss by the size of the batch, or by 1 if that is unknown.
    """
    return program.get_concrete_function(spec)
