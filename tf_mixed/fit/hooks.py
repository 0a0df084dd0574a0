"""Every patch of Keras's `fit`.

Importing this module wraps four of Keras's public methods. They behave as before for a model that
has none of our optimizers and callbacks.

    Model.fit                     notes which model is in `fit`, and detaches its clients at the end
    Model.evaluate                ends what `edit_logs_of_evaluate` began
    Model.make_train_function     calls the functions in `AFTER_TRAIN_FUNCTION`
    CallbackList.on_train_begin   calls the functions in `BEFORE_CALLBACKS`, and notes the list

`attach` and `split_train_function` patch one model: its train function, and an epoch's logs.
"""

from __future__ import annotations

import contextlib
import contextvars
import functools
import warnings
from collections.abc import Callable
from typing import Any

import keras
import keras.src.ops
from keras.callbacks import CallbackList

from tf_mixed import scopes
from tf_mixed.compat import keras_models
from tf_mixed.fit import split
from tf_mixed.fit.runner import Attempts, Client, Runner, TrainFunction

# An optimizer is never shown its model, so Horovod's finds it through these. The first kind is
# called by `fit` and by `train_on_batch`. The second gets the callbacks of a `fit`, to add to.
AFTER_TRAIN_FUNCTION: list[Callable[[keras.Model], None]] = []
BEFORE_CALLBACKS: list[Callable[[keras.Model, CallbackList], None]] = []

_MODEL_IN_FIT = contextvars.ContextVar[keras.Model | None]("model_in_fit", default=None)
# The lists whose `on_train_begin` is running, the outermost first. A list may hold another.
_OPEN_LISTS = contextvars.ContextVar[tuple[CallbackList, ...]]("open_lists", default=())
_AFTER_BEGIN = contextvars.ContextVar[list[Callable[[CallbackList], None]] | None](
    "after_begin", default=None
)
_EVALUATION = contextvars.ContextVar[contextlib.ExitStack | None]("evaluation", default=None)
_IS_OUR_CALL = contextvars.ContextVar("is_our_call", default=False)  # of `make_train_function`
_ATTACHED = "_tf_mixed_runner"  # a model's attribute, while its runner has clients


def runner_of(model: keras.Model) -> Runner:
    """It lasts as long as the train function that it replaces: until the next `compile`."""
    if model.train_function is None:
        model.make_train_function()
    if not isinstance(model.train_function, Runner):
        model.train_function = Runner(model)
    return model.train_function


def attach(model: keras.Model, client: Client) -> None:
    """Call it from a callback's `on_train_begin`, and `detach_all` from its `on_train_end`."""
    runner, history = runner_of(model), vars(model).get("history")
    if runner.history is not history:  # a custom loop has failed, and left its clients behind
        runner.clients, runner.history = [], history
    runner.clients.append(client)
    vars(model)[_ATTACHED] = runner
    on_epoch_logs(model, runner.epoch_logs)


def clients_of(model: keras.Model) -> list[Client]:
    return runner.clients if (runner := vars(model).get(_ATTACHED)) else []


def detach_all(model: keras.Model) -> None:
    if runner := vars(model).pop(_ATTACHED, None):
        runner.clients = []
        on_epoch_logs(model, None)


def all_callbacks() -> list[keras.callbacks.Callback]:
    """For use in `on_train_begin`. Keras tells a callback nothing of the others in its list."""
    return list(lists[-1].callbacks) if (lists := _OPEN_LISTS.get()) else []


def call_after_callbacks(function: Callable[[], None]) -> None:
    """For use in `on_train_begin`. Calls `function` after every callback's `on_train_end`."""
    for callbacks in _OPEN_LISTS.get()[:1]:
        callbacks.callbacks.append(_Last(function))


def call_after_begin(function: Callable[[CallbackList], None]) -> None:
    """For use in `on_train_begin`. Calls `function` with the list, when all in it have begun."""
    if (functions := _AFTER_BEGIN.get()) is not None:
        functions.append(function)


def holds(callback: keras.callbacks.Callback, kind: type) -> bool:
    """Whether it is of that kind, or is a list with such a callback at any depth."""
    if isinstance(callback, CallbackList):
        return any(holds(member, kind) for member in callback.callbacks)
    return isinstance(callback, kind)


def edit_logs_of_evaluate(model: keras.Model, edit: Callable[[Any], Any]) -> None:
    """For use in `on_test_begin`. `evaluate` returns what `edit` makes of its logs."""
    if stack := _EVALUATION.get():
        stack.enter_context(final_logs_edited(model, edit))


class OneRunCallback(keras.callbacks.Callback):
    """Serves one run, and is removed from its list before the next."""


class _Last(OneRunCallback):
    def __init__(self, function: Callable[[], None]) -> None:
        super().__init__()
        self._function = function

    def on_train_end(self, logs: Any = None) -> None:
        self._function()


def attempts_of(model: keras.Model) -> Attempts | None:
    runner = model.train_function
    return runner.attempts if isinstance(runner, Runner) else None


def split_train_function(model: keras.Model) -> None:
    """Keeps the collectives of a model with `jit_compile=True` out of XLA."""
    if not model.jit_compile or (runner := runner_of(model)).is_split:
        return
    runner.is_split = True
    runner.wrap(function_for(model, model.train_step))


def function_for(model: keras.Model, step: Callable[[Any], Any]) -> TrainFunction:
    """The train function that the model would have with `step` as its `train_step`."""
    runner, jit_compile = runner_of(model), model.jit_compile
    if runner.is_split:
        # Have Keras make a function without XLA, around a step that compiles its own first part.
        step, model.jit_compile = split.split_step(model, step), False
    try:
        with scopes.shadowed(model, "train_step", step), scopes.assigned(_IS_OUR_CALL, True):
            model.make_train_function(force=True)
        function: TrainFunction = model.train_function
        return function
    finally:
        model.train_function = runner
        if runner.is_split:
            model.jit_compile = jit_compile


def _wraps(owner: type, name: str) -> Callable[[Callable[..., Any]], None]:
    """Replaces a method by `wrapper(original, self)`. `original` has all its arguments bound."""

    def install(wrapper: Callable[..., Any]) -> None:
        original = getattr(owner, name)

        @functools.wraps(original)
        def method(self: Any, *args: Any, **kwargs: Any) -> Any:
            return wrapper(functools.partial(original, self, *args, **kwargs), self)

        setattr(owner, name, method)

    return install


@_wraps(keras.Model, "fit")
def _fit(original: Callable[[], Any], model: keras.Model) -> Any:
    detach_all(model)
    try:
        with scopes.assigned(_MODEL_IN_FIT, model), scopes.assigned(_OPEN_LISTS, ()):
            return original()
    finally:
        detach_all(model)  # after an exception, Keras calls no `on_train_end`


@_wraps(keras.Model, "evaluate")
def _evaluate(original: Callable[[], Any], model: keras.Model) -> Any:
    with contextlib.ExitStack() as stack, scopes.assigned(_EVALUATION, stack):
        return original()


@_wraps(keras.Model, "make_train_function")
def _make_train_function(original: Callable[[], Any], model: keras.Model) -> Any:
    result = original()
    if _IS_OUR_CALL.get():
        return result
    if vars(model).get(_ATTACHED) not in (None, model.train_function):
        _reattach(model)
    for hook in AFTER_TRAIN_FUNCTION:
        hook(model)
    return result


def _reattach(model: keras.Model) -> None:
    """A callback has compiled the model again, as to unfreeze layers, and so dropped the runner."""
    clients, optimizers = clients_of(model), set(map(id, keras_models.optimizers_of(model)))
    detach_all(model)
    for client in clients:
        if optimizers.issuperset(map(id, client.optimizers)):
            attach(model, client)
        else:
            warnings.warn(
                "The model got another optimizer during training, so `OverflowGuard` and "
                "`LossScaleMonitor` do nothing from here on. Call `fit` again after `compile`.",
                stacklevel=2,
            )


@_wraps(CallbackList, "on_train_begin")
def _on_train_begin(original: Callable[[], Any], callbacks: CallbackList) -> Any:
    callbacks.callbacks[:] = [c for c in callbacks.callbacks if not isinstance(c, OneRunCallback)]
    if (model := _MODEL_IN_FIT.get()) is not None:
        _MODEL_IN_FIT.set(None)  # only the first list to begin is that of `fit` itself
        for hook in BEFORE_CALLBACKS:
            hook(model, callbacks)
    outer = _OPEN_LISTS.get()
    functions: list[Callable[[CallbackList], None]] = []
    with scopes.assigned(_OPEN_LISTS, (*outer, callbacks)):
        if outer:
            return original()
        with scopes.assigned(_AFTER_BEGIN, functions):
            result = original()
    for function in functions:
        function(callbacks)
    return result


def on_epoch_logs(
    model: keras.Model, edit: Callable[[Any, Callable[[Any], Any]], Any] | None
) -> None:
    """Has `fit` and `evaluate` take their final logs from `edit(last logs, Keras's own way)`."""
    vars(model).pop("_get_metrics_result_or_logs", None)
    if edit is not None:
        original = model._get_metrics_result_or_logs
        vars(model)["_get_metrics_result_or_logs"] = lambda logs: edit(logs, original)


def final_logs_edited(
    model: keras.Model, edit: Callable[[Any], Any]
) -> contextlib.AbstractContextManager[None]:
    """Has `evaluate` pass its final logs through `edit`, in a block."""
    original = model._get_metrics_result_or_logs
    return scopes.shadowed(model, "_get_metrics_result_or_logs", lambda x: edit(original(x)))
