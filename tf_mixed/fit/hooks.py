"""Every patch of Keras's `fit`.

Importing this module wraps four of Keras's public methods. For a model that has none of our
optimizers and callbacks, each wrapper only calls the original.

    Model.make_train_function     calls the functions in `AFTER_TRAIN_FUNCTION`
    Model.fit                     notes which model is in `fit`, and detaches its clients at the end
    CallbackList.on_train_begin   calls the functions in `BEFORE_CALLBACKS`, and notes the list
    CallbackList.on_train_end     detaches the clients, and gives them their last event

`attach` and `split_train_function` patch one model.
"""

from __future__ import annotations

import contextvars
import functools
from collections.abc import Callable
from typing import Any

import keras

from tf_mixed import internals, scopes
from tf_mixed.fit import split
from tf_mixed.fit.runner import Client, Runner

# An optimizer is never shown its model, so Horovod's finds it through these. The first kind is
# called by `fit` and by `train_on_batch`. The second gets the callbacks of a `fit`, to add to.
AFTER_TRAIN_FUNCTION: list[Callable[[keras.Model], None]] = []
BEFORE_CALLBACKS: list[Callable[[keras.callbacks.CallbackList], None]] = []

_MODEL_IN_FIT = contextvars.ContextVar[keras.Model | None]("model_in_fit", default=None)
_BEGINNING = contextvars.ContextVar[keras.callbacks.CallbackList | None]("beginning", default=None)


def runner_of(model: keras.Model) -> Runner:
    """It lasts as long as the train function that it replaces: until the next `compile`."""
    if not isinstance(model.train_function, Runner):
        model.train_function = Runner(model)
    return model.train_function


def attach(model: keras.Model, client: Client) -> None:
    """Call it from `on_train_begin`, and `detach_all` from `on_train_end`."""
    (runner := runner_of(model)).clients.append(client)
    internals.on_epoch_logs(model, runner.epoch_logs)


def clients_of(model: keras.Model | None) -> list[Client]:
    runner = internals.train_function_of(model)
    return runner.clients if isinstance(runner, Runner) else []


def detach_all(model: keras.Model | None) -> list[Client]:
    """Returns the clients that it had."""
    if clients := clients_of(model):
        runner_of(model).clients = []
        internals.on_epoch_logs(model, None)
    return clients


def all_callbacks() -> list[keras.callbacks.Callback]:
    """Those of the `fit` that is beginning. Keras tells a callback nothing of the others."""
    return list(callbacks.callbacks) if (callbacks := _BEGINNING.get()) else []


def split_train_function(model: keras.Model) -> None:
    """Keeps the collectives of a model with `jit_compile=True` out of XLA."""
    if not model.jit_compile or (runner := runner_of(model)).is_split:
        return
    model.jit_compile = False
    with scopes.shadowed(model, "train_step", split.split_step(model, model.train_step)):
        model.make_train_function(force=True)
    model.jit_compile = True
    runner.wrap(runner_of(model).function)
    model.train_function, runner.is_split = runner, True


def _wraps(owner: type, name: str) -> Callable[[Callable[..., Any]], None]:
    """Puts a function in place of a method. Its first argument is the original method."""

    def install(wrapper: Callable[..., Any]) -> None:
        original = getattr(owner, name)

        @functools.wraps(original)
        def method(self: Any, *args: Any, **kwargs: Any) -> Any:
            return wrapper(functools.partial(original, self, *args, **kwargs), self)

        setattr(owner, name, method)

    return install


@_wraps(keras.Model, "make_train_function")
def _make_train_function(original: Callable[[], Any], model: keras.Model) -> Any:
    result = original()
    for hook in AFTER_TRAIN_FUNCTION:
        hook(model)
    return result


@_wraps(keras.Model, "fit")
def _fit(original: Callable[[], Any], model: keras.Model) -> Any:
    try:
        with scopes.assigned(_MODEL_IN_FIT, model):
            return original()
    finally:
        detach_all(model)  # after an exception, Keras calls no `on_train_end`


@_wraps(keras.callbacks.CallbackList, "on_train_begin")
def _on_train_begin(original: Callable[[], Any], callbacks: keras.callbacks.CallbackList) -> Any:
    model, outer = callbacks.model, _BEGINNING.get()
    if not (outer and outer.model is model):  # else this list is a member of that one
        detach_all(model)  # a loop of the user's own may have failed too
        if model is not None and model is _MODEL_IN_FIT.get():
            for hook in BEFORE_CALLBACKS:
                hook(callbacks)
    with scopes.assigned(_BEGINNING, callbacks):
        return original()


@_wraps(keras.callbacks.CallbackList, "on_train_end")
def _on_train_end(original: Callable[[], Any], callbacks: keras.callbacks.CallbackList) -> None:
    clients = detach_all(callbacks.model)
    original()
    for client in clients:
        client.after_callbacks()
