"""How a feature attaches to Keras's `fit`.

An optimizer or a layer carries an `Extension`, and the first one installs seven patches. They find
the extensions that a model holds, and leave a model without any as it is.

    Model.fit                     notes which model is in `fit`, and detaches its clients at the end
    Model.evaluate                ends what `edit_logs_of_evaluate` began
    Model.make_train_function     calls each extension's `after_function`, and tells the guard
    Model.make_test_function      the same
    Model.make_predict_function   the same
    CallbackList.on_train_begin   calls each extension's `before_callbacks`, and notes the list
    CallbackList.on_predict_begin tells the guard whether several batches will come

All else here patches one model: its three functions, and the logs of an epoch or of `evaluate`.
"""

from __future__ import annotations

import contextlib
import contextvars
import functools
import pkgutil
import threading
import warnings
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import keras
from keras.callbacks import CallbackList

from tf_mixed import scopes
from tf_mixed.compat import keras_layers, keras_models, keras_optimizers, patches
from tf_mixed.fit import guards, split
from tf_mixed.fit.guards import Guard, GuardedFunction
from tf_mixed.fit.runner import Client, Runner, TrainFunction

_EXTENSIONS = "_tf_mixed_extensions"  # an attribute of an optimizer or a layer
_ATTACHED = "_tf_mixed_runner"  # a model's attribute, while its runner has clients
_FINAL_LOGS = "_get_metrics_result_or_logs"  # Keras's method, for an epoch and for `evaluate`


@dataclass(frozen=True)
class Extension:
    """What a feature does for each model that holds one of its optimizers or layers."""

    # It gets the name of a function that the model has made. For the train function, it is called
    # by each `fit` and `train_on_batch`. For the others, only if anything may have changed.
    after_function: Callable[[keras.Model, str], None] = lambda model, name: None
    # It gets the callbacks of a `fit`, to add to.
    before_callbacks: Callable[[keras.Model, CallbackList], None] = lambda model, callbacks: None


class HookedCallback(keras.callbacks.Callback):
    """Abstract: a callback that uses this module, even on a model without extensions."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        install()  # here, since unpickling calls no `__init__`
        return super().__new__(cls)


@dataclass
class _KerasRun:
    """One `fit` or `evaluate`, or the `on_train_begin` of a custom loop."""

    model: keras.Model | None = None  # that of `fit`, until its callbacks have begun
    # The lists whose `on_train_begin` is running, the outermost first. A list may hold another.
    open_lists: list[CallbackList] = field(default_factory=list)
    after_begin: list[Callable[[CallbackList], None]] = field(default_factory=list)
    evaluation: contextlib.ExitStack | None = None  # closes as `evaluate` ends
    is_making_function: bool = False  # for `function_for`, and not for the model itself


_LOCK = threading.RLock()
_RUN = contextvars.ContextVar[_KerasRun | None]("keras_run", default=None)


# The models whose functions of these names were shown to their extensions since the last `extend`.
_SHOWN = {name: weakref.WeakSet[keras.Model]() for name in (guards.TEST, guards.PREDICT)}


def _current_run() -> _KerasRun:
    return _RUN.get() or _KerasRun()


def extend(owner: keras.Optimizer | keras.Layer, extension: Extension) -> None:
    install()
    # By name, since it builds on `autocast`, which `load_model` may have to turn on.
    of_files = pkgutil.resolve_name("tf_mixed.files:install")()
    for models in _SHOWN.values():
        models.clear()
    earlier = vars(owner).get(_EXTENSIONS, ())
    vars(owner)[_EXTENSIONS] = tuple(dict.fromkeys((*earlier, extension, of_files)))


def extensions_of(model: keras.Model) -> list[Extension]:
    owners = (*keras_layers.all_layers(model), *keras_models.optimizers_of(model))
    return list(dict.fromkeys(x for owner in owners for x in vars(owner).get(_EXTENSIONS, ())))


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
    vars(model).pop(_FINAL_LOGS, None)
    original = getattr(model, _FINAL_LOGS)
    vars(model)[_FINAL_LOGS] = lambda logs: runner.epoch_logs(logs, original)


def clients_of(model: keras.Model) -> list[Client]:
    return runner.clients if (runner := vars(model).get(_ATTACHED)) else []


def detach_all(model: keras.Model) -> None:
    if runner := vars(model).pop(_ATTACHED, None):
        runner.clients = []
        vars(model).pop(_FINAL_LOGS, None)


def all_callbacks() -> list[keras.callbacks.Callback]:
    """For use in `on_train_begin`. Keras tells a callback nothing of the others in its list."""
    return list(lists[-1].callbacks) if (lists := _current_run().open_lists) else []


def call_after_callbacks(function: Callable[[], None]) -> None:
    """For use in `on_train_begin`. Calls `function` after every callback's `on_train_end`."""
    for callbacks in _current_run().open_lists[:1]:
        callbacks.callbacks.append(_Last(function))


def call_after_begin(function: Callable[[CallbackList], None]) -> None:
    """For use in `on_train_begin`. Calls `function` with the list, when all in it have begun."""
    if (run := _current_run()).open_lists:
        run.after_begin.append(function)


def holds(callback: keras.callbacks.Callback, kind: type) -> bool:
    """Whether it is of that kind, or is a list with such a callback at any depth."""
    if isinstance(callback, CallbackList):
        return any(holds(member, kind) for member in callback.callbacks)
    return isinstance(callback, kind)


def edit_logs_of_evaluate(model: keras.Model, edit: Callable[[Any], Any]) -> None:
    """For use in `on_test_begin`. `evaluate` returns what `edit` makes of its logs."""
    if stack := _current_run().evaluation:
        original = getattr(model, _FINAL_LOGS)
        stack.enter_context(scopes.shadowed(model, _FINAL_LOGS, lambda x: edit(original(x))))


class OneRunCallback(keras.callbacks.Callback):
    """Serves one run, and is removed from its list before the next."""


class _Last(OneRunCallback):
    def __init__(self, function: Callable[[], None]) -> None:
        super().__init__()
        self._function = function

    def on_train_end(self, logs: Any = None) -> None:
        self._function()


def guard_of(model: keras.Model, name: str) -> Guard | None:
    function = getattr(model, name)
    return function.guard if isinstance(function, Runner | GuardedFunction) else None


def set_guard(model: keras.Model, name: str, guard: Guard) -> None:
    function = runner_of(model) if name == guards.TRAIN else getattr(model, name)
    if isinstance(function, Runner | GuardedFunction):
        function.guard = guard
    else:
        setattr(model, name, GuardedFunction(function, model.steps_per_execution, guard))


def stand_ins_of(model: keras.Model) -> Sequence[keras.Optimizer]:
    runner = model.train_function
    return runner.stand_ins.wrappers if isinstance(runner, Runner) and runner.stand_ins else ()


def split_train_function(model: keras.Model) -> None:
    """Keeps the collectives of a model with `jit_compile=True` out of XLA."""
    if not model.jit_compile or (runner := runner_of(model)).is_split:
        return
    runner.is_split = True
    runner.wrap(function_for(runner, model.train_step))


def function_for(runner: Runner, step: Callable[[Any], Any]) -> TrainFunction:
    """The train function that the model would have with `step` as its `train_step`."""
    model = runner.model
    present, jit_compile = model.train_function, model.jit_compile
    if runner.is_split:
        # Have Keras make a function without XLA, around a step that compiles its own first part.
        step, model.jit_compile = split.split_step(model, step), False
    try:
        own_call = _KerasRun(is_making_function=True)
        with scopes.shadowed(model, "train_step", step), scopes.assigned(_RUN, own_call):
            # An override that wraps Keras's function is around the runner already.
            (type(model) if runner.is_users else keras.Model).make_train_function(model, force=True)
        function: TrainFunction = model.train_function
        return function
    finally:
        model.train_function = present
        if runner.is_split:
            model.jit_compile = jit_compile


@functools.cache
def install() -> None:
    """A callback that is made in the arguments of `evaluate` comes too late for that call."""
    patches.install(patches.FIT, functools.partial(_wrapped, _fit))
    patches.install(patches.EVALUATE, functools.partial(_wrapped, _evaluate))
    patches.install(patches.MAKE_TRAIN_FUNCTION, functools.partial(_wrapped, _make_train_function))
    for target, name in zip(patches.MAKE_OTHER_FUNCTIONS, _SHOWN, strict=True):
        wrapper = functools.partial(_make_other_function, name)
        patches.install(target, functools.partial(_wrapped, wrapper))
    patches.install(patches.TRAIN_BEGIN, functools.partial(_wrapped, _on_train_begin))
    patches.install(patches.PREDICT_BEGIN, functools.partial(_wrapped, _on_predict_begin))


def _wrapped(wrapper: Callable[..., Any], original: Callable[..., Any]) -> Callable[..., Any]:
    """A method that calls `wrapper(original, self)`, with all arguments of `original` bound."""

    @functools.wraps(original)
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        return wrapper(functools.partial(original, self, *args, **kwargs), self)

    return method


def _fit(original: Callable[[], Any], model: keras.Model) -> Any:
    detach_all(model)
    try:
        with scopes.assigned(_RUN, _KerasRun(model)):
            return original()
    finally:
        detach_all(model)  # after an exception, Keras calls no `on_train_end`


def _evaluate(original: Callable[[], Any], model: keras.Model) -> Any:
    with contextlib.ExitStack() as stack, scopes.assigned(_RUN, _KerasRun(evaluation=stack)):
        return original()


def _make_train_function(original: Callable[[], Any], model: keras.Model) -> Any:
    result = original()
    if _current_run().is_making_function:
        return result
    if vars(model).get(_ATTACHED) not in (None, model.train_function):
        _reattach(model)
    _begin_call(model, guards.TRAIN, extensions_of(model))
    return result


def _make_other_function(name: str, original: Callable[[], Any], model: keras.Model) -> Any:
    """Each request to a served model comes here, so it must not walk the layers every time."""
    before, result = getattr(model, name), original()
    is_known = getattr(model, name) is before and model in _SHOWN[name]
    _begin_call(model, name, [] if is_known else extensions_of(model))
    _SHOWN[name].add(model)
    return result


def _begin_call(model: keras.Model, name: str, extensions: list[Extension]) -> None:
    with _LOCK:
        for extension in extensions:
            extension.after_function(model, name)
    if guard := guard_of(model, name):
        guard.begin_call()


def _reattach(model: keras.Model) -> None:
    """A callback has compiled the model again, as to unfreeze layers, and so dropped the runner."""
    clients = clients_of(model)
    optimizers = {id(keras_optimizers.innermost(x)) for x in keras_models.optimizers_of(model)}
    detach_all(model)
    for client in clients:
        if all(id(keras_optimizers.innermost(x)) in optimizers for x in client.optimizers):
            attach(model, client)
        else:
            warnings.warn(
                "The model got another optimizer during training, so `OverflowGuard` and "
                "`LossScaleMonitor` do nothing from here on. Call `fit` again after `compile`.",
                stacklevel=2,
            )


def _on_train_begin(original: Callable[[], Any], callbacks: CallbackList) -> Any:
    for callback in [c for c in callbacks.callbacks if isinstance(c, OneRunCallback)]:
        callbacks.callbacks.remove(callback)
    run = _current_run()
    model, run.model = run.model, None  # only the first list to begin is that of `fit`
    for extension in [] if model is None else extensions_of(model):
        extension.before_callbacks(model, callbacks)
    if is_outermost := not run.open_lists:
        run.after_begin = []
    run.open_lists.append(callbacks)
    try:
        with scopes.assigned(_RUN, run):
            result = original()
    finally:
        run.open_lists.pop()
    for function in run.after_begin if is_outermost else ():
        function(callbacks)
    return result


def _on_predict_begin(original: Callable[[], Any], callbacks: CallbackList) -> Any:
    model = callbacks.model
    guard = guard_of(model, guards.PREDICT) if isinstance(model, keras.Model) else None
    if guard and callbacks.params.get("steps") != 1:
        guard.expect_several_batches()
    return original()
