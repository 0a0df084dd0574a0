"""Says when a model is compared with float32: in each of Keras's methods, and in a custom loop."""

from __future__ import annotations

import contextlib
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import Any, cast, final

import keras
import tensorflow as tf

from tf_mixed import progress, transactions, world
from tf_mixed.autocasting import arguments, marking
from tf_mixed.autocasting.check import messages, subjects
from tf_mixed.autocasting.check.checker import Checker, IncomparableError
from tf_mixed.autocasting.check.fingerprint import Fingerprint
from tf_mixed.autocasting.check.search import Fault
from tf_mixed.autocasting.weights import storage
from tf_mixed.compare import batches
from tf_mixed.compat import tf_functions
from tf_mixed.errors import UserError
from tf_mixed.fit import guards, hooks

_FIRST_STEPS, _LONGEST_PAUSE = (0, 64, 512, 2048), 2**14
# So many calls of a method begin with a check, and then each that follows one of so many steps.
_FIRST_CALLS, _LONG_CALL = 4, 256
# Shares of a layer's size. So many changes below the large one bring a check, and then a few more.
_LARGE_CHANGE, _CHANGE_IN_TRAINING, _FIRST_CHANGES = 0.25, 0.05, 16
_OF_LOOP = "_tf_mixed_schedule"  # the attribute of a model in a custom loop
_AGREED: set[str] = set()  # by their names, since one rank alone may load a model again

Check = Callable[[Checker, Any], list[Fault]]  # gets the data of a step
Gather = Callable[[Any], list[Any]]  # from a value to that of each rank


@final
class Schedule:
    """The checks of one way to run a model, since the last `autocast`.

    Each rank compares by itself, and they share only what they have found. So none can wait for
    another that has failed.
    """

    def __init__(
        self,
        model: keras.Layer,
        check: Check,
        ranks: Callable[[], Gather | None],
        is_compiled: bool,
    ) -> None:
        self.model, self.setting = model, marking.calls_behind(model)
        self.steps = self._due = self._calls = self._steps_before_call = 0
        self._checker, self._check, self._ranks = Checker(model, is_compiled), check, ranks
        self._weights = Fingerprint(model)  # at the latest check
        self._tolerated_change = _CHANGE_IN_TRAINING if check is _check_training else 0.0
        self._small_changes, self._is_beginning = 0, False
        self._said: set[str] = set()
        self._lock = threading.RLock()

    def begin_call(self) -> None:
        self._calls, self._is_beginning = self._calls + 1, True

    def needs_batch(self) -> bool:
        """Under Horovod, the ranks ask this together, and get the same answer."""
        with self._lock:
            if self._is_beginning:
                self._is_beginning = False
                self._plan_call()
            return self.steps >= self._due

    def _plan_call(self) -> None:
        is_due = self._calls <= _FIRST_CALLS or self.steps - self._steps_before_call >= _LONG_CALL
        if is_due or self._has_new_weights():
            self._due = self.steps
        if gather := self._ranks():
            steps, dues = zip(*gather((self.steps, self._due)), strict=True)
            self.steps, self._due = max(steps), min(dues)
        self._steps_before_call = self.steps

    def _has_new_weights(self) -> bool:
        """Training changes them too, so only some of the small changes bring a check."""
        change = self._weights.change()
        may_be_small = self._small_changes < _FIRST_CHANGES + self.steps / _LONG_CALL
        is_new = change > (self._tolerated_change if may_be_small else _LARGE_CHANGE)
        self._small_changes += is_new and change <= _LARGE_CHANGE
        return is_new

    @contextlib.contextmanager
    def around(self, data: Any, steps: int) -> Iterator[None]:
        """Goes around steps. If they fail, as on a wrong shape, their check has not counted."""
        with contextlib.ExitStack() as stack:
            with self._lock:  # another thread's step waits for the verdict
                is_due = data is not None and self.needs_batch()
                if failure := self._check_now(data) if is_due else "":
                    stack.enter_context(transactions.undone(only_on_error=True))
                    marking.leave_in_float32(self.model)
            try:
                yield
            except Exception:
                self._due = self.steps if is_due else self._due
                raise
        self.steps += steps
        if failure:
            self._say(messages.of_failure(failure))

    def _check_now(self, data: Any) -> str:
        """Returns why the model could not be compared, if it could not."""
        faults, failure = list[Fault](), ""
        if marking.wants_check(self.model):
            try:
                with progress.shown("autocast"):
                    faults = self._check(self._checker, data)
            except IncomparableError as error:
                failure = str(error)
            except Exception as error:  # the other ranks are waiting
                failure = messages.of_error(error)
        message = messages.of_faults(self.model, faults)
        if gather := self._ranks():
            message, failure = self._shared(gather, message, failure)
        later = [step for step in _FIRST_STEPS if step > self.steps]
        self._due = later[0] if later else self.steps + min(self.steps, _LONGEST_PAUSE)
        self._weights.take()
        if message and not failure:
            self._say(message, "" if any(fault.products for fault in faults) else "TF32")
        return failure

    def _shared(self, gather: Gather, message: str, failure: str) -> tuple[str, str]:
        """Moves what any rank has moved, and gives a message and a failure of any."""
        own = (arguments.kept_in(self.model), message, failure)
        kept, texts, failures = zip(*gather(own), strict=True)
        arguments.keep_all(self.model, kept)
        return message or max(texts), failure or max(failures)

    def _say(self, message: str, kind: str = "") -> None:
        if (kind or message) not in self._said:
            self._said.add(kind or message)
            warnings.warn(message, stacklevel=2)


def _check_training(checker: Checker, data: Any) -> list[Fault]:
    batch = batches.whole(data)
    faults = checker.check(subjects.of_training(checker.model), batch)
    return faults + checker.check_inference(batch)


def _check_evaluation(checker: Checker, data: Any) -> list[Fault]:
    return checker.check(subjects.of_evaluation(checker.model), batches.whole(data))


def _check_prediction(checker: Checker, data: Any) -> list[Fault]:
    return checker.check(subjects.of_prediction(checker.model), batches.whole(data))


_CHECKS = {
    guards.TRAIN: _check_training,
    guards.TEST: _check_evaluation,
    guards.PREDICT: _check_prediction,
}


def for_function(model: keras.Model, function: str, known: Any) -> Schedule | None:
    """That of one of the model's functions. It is the `known` one, unless that is out of date."""
    if known and known.setting == marking.calls_behind(model):
        return cast("Schedule", known)
    if not marking.wants_check(model):
        return None

    def ranks() -> Gather | None:
        """Only `fit` keeps ranks in lockstep. A rank may evaluate or predict alone."""
        clients = hooks.clients_of(model) if function == guards.TRAIN else []
        return next(filter(None, (client.gather for client in clients)), None)

    is_compiled = bool(model.jit_compile) and not model.run_eagerly
    return Schedule(model, _CHECKS[function], ranks, is_compiled)


def autocast_check(model: keras.Layer, compute_loss: Callable[..., Any], *data: Any) -> None:
    """Gives a custom loop the check that `fit` makes under `autocast`. Call it before each step.

    It compares with float32 at the first call and then at growing intervals, and else returns at
    once. Products whose rounding does harm move to float32, and each `tf.function` that runs them
    is then traced anew. It changes nothing else. Under Horovod, every rank must call it.

    Args:
        model: A model or layer under `autocast`.
        compute_loss: Runs the model on `data`, and returns the loss, without a loss scale. It is
            traced as a `tf.function` would trace it.
        *data: This step's batch.
    """
    if not tf.executing_eagerly():
        raise UserError("`autocast_check` decides in Python. Call it outside `tf.function`.")
    if not (isinstance(model, keras.Layer) and callable(compute_loss)):
        raise TypeError(
            "Call it as `autocast_check(model, compute_loss, x, y)`, with a function of the batch. "
            f"Received: {type(model).__name__} and {type(compute_loss).__name__}"
        )
    if model.name not in _AGREED:  # a rank that has no check would leave the others waiting
        arguments.require_alike(list(enumerate(world.gather(arguments.of_all(model)))))
        _AGREED.add(model.name)
    if not marking.wants_check(model):
        return
    schedule: Schedule | None = vars(model).get(_OF_LOOP)
    if schedule is None or schedule.setting != marking.calls_behind(model):
        schedule = vars(model)[_OF_LOOP] = Schedule(model, _check_loop, lambda: world.gather, True)
        schedule.begin_call()
    with schedule.around((compute_loss, data), 1):
        pass


def _check_loop(checker: Checker, step: tuple[Callable[..., Any], Any]) -> list[Fault]:
    (compute_loss, data), model = step, checker.model
    storage.promote_trained(model)
    key = (compute_loss, *map(id, model.trainable_weights))
    subject = subjects.of_loss(
        model, key, lambda batch: tf_functions.call_traced(compute_loss, *batch.x)
    )
    return checker.check([subject], batches.whole(data))
