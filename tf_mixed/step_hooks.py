"""Lets callbacks wrap a model's training step for the length of one `fit`, in any order."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import keras

from tf_mixed import internals
from tf_mixed.optimizers.base import ScalingOptimizer

Step = Callable[[Any], Any]  # takes a batch, and is traced
Function = Callable[[Iterator[Any]], Any]  # takes an iterator, and runs in Python


class Hook(NamedTuple):
    depth: int  # a deeper hook lies closer to the user's step
    wrap_function: Callable[[Function], Function]
    wrap_step: Callable[[keras.Model, Step], Step] | None = None
    compiles_itself: bool = False  # `wrap_step` takes over XLA compilation
    step_logs: Callable[[], dict[str, float]] = dict  # more logs, for each step and the epoch
    trained_nothing: Callable[[], bool] = bool  # asked when an epoch ends


class _Hooked:
    """Stands in for `model.train_function`."""

    def __init__(self, model: keras.Model) -> None:
        self.model, self.original, self.history = model, model.train_function, model.history
        self.hooks: list[Hook] = []
        self.function: Function | None = None
        self.plain_logs: Any = None
        self.logs: dict[str, Any] | None = None
        internals.on_epoch_logs(model, self.epoch_logs)

    def is_stale(self) -> bool:
        """Whether its `fit` ended in an exception. Each `fit` makes a new `History`."""
        return self.model.history is not self.history

    def __call__(self, iterator: Iterator[Any]) -> Any:
        if self.is_stale():
            detach(self.model)
            return self.original(iterator)
        if self.function is None:
            hooks = sorted(self.hooks, key=lambda hook: -hook.depth)
            self.function = self._traced([hook for hook in hooks if hook.wrap_step])
            for hook in hooks:
                self.function = hook.wrap_function(self.function)
        self.plain_logs = self.function(iterator)
        self.logs = {**(self.plain_logs or {}), **self._more_logs()}
        return self.logs

    def _more_logs(self) -> dict[str, float]:
        return {name: value for hook in self.hooks for name, value in hook.step_logs().items()}

    def epoch_logs(self, logs: Any, original: Callable[[Any], Any]) -> Any:
        if logs is not self.logs:  # those of `evaluate`
            return original(logs)
        logs = original(self.plain_logs or {})
        if any(hook.trained_nothing() for hook in self.hooks):
            logs = dict.fromkeys(logs, float("nan"))  # an empty mean is 0, the best loss ever
        return {**logs, **self._more_logs()}

    def _traced(self, hooks: list[Hook]) -> Function:
        # Kept on the original, so that the next `fit` reuses it and the next `compile` drops it.
        made: dict[Any, Function] = vars(self.original).setdefault("hooked", {(): self.original})
        wrappers = tuple(hook.wrap_step for hook in hooks if hook.wrap_step)
        if wrappers not in made:
            model, step, jit_compile = self.model, self.model.train_step, self.model.jit_compile
            for wrap in wrappers:
                step = wrap(model, step)
            model.jit_compile = jit_compile and not any(hook.compiles_itself for hook in hooks)
            with shadowed(model, "train_step", step):
                model.make_train_function(force=True)
            made[wrappers], model.train_function = model.train_function, self
            model.jit_compile = jit_compile
        return made[wrappers]


def attach(model: keras.Model, hook: Hook) -> None:
    """Call it from `on_train_begin`, and `detach` from `on_train_end`."""
    if isinstance(model.train_function, _Hooked) and model.train_function.is_stale():
        detach(model)
    if not isinstance(model.train_function, _Hooked):
        model.train_function = _Hooked(model)
    model.train_function.hooks.append(hook)


def detach(model: keras.Model) -> None:
    internals.on_epoch_logs(model, None)
    if isinstance(model.train_function, _Hooked):
        model.train_function = model.train_function.original


@contextlib.contextmanager
def shadowed(target: Any, name: str, value: Any) -> Iterator[None]:
    """Gives one object another method for a while, unseen by Keras's attribute tracking."""
    attributes = vars(target)
    saved = {name: attributes[name]} if name in attributes else {}
    attributes[name] = value
    try:
        yield
    finally:
        del attributes[name]
        attributes.update(saved)


def next_batches(model: keras.Model, iterator: Iterator[Any]) -> list[Any]:
    """The batches of one execution. As Keras does, it raises `StopIteration` if there are none."""
    batches = list(itertools.islice(iterator, model.steps_per_execution))
    if not batches:
        raise StopIteration
    return batches


def optimizers_of(model: keras.Model) -> list[keras.Optimizer]:
    """`model.optimizer` and any others that the model holds, as a GAN does."""
    held = [getattr(model, "optimizer", None)]
    for value in vars(model).values():
        value = list(value.values()) if isinstance(value, dict) else value
        held += value if isinstance(value, list | tuple) else [value]
    return list({id(o): o for o in held if isinstance(o, keras.Optimizer)}.values())


def scaling_optimizers_of(model: keras.Model, callback: str) -> list[ScalingOptimizer]:
    found = [o for o in optimizers_of(model) if isinstance(o, ScalingOptimizer)]
    if not found:
        raise ValueError(
            f"{callback} needs one of tf_mixed's optimizers, and the model has "
            f"{type(model.optimizer).__name__}. Compile it with "
            "`optimizer=tf_mixed.AdaptiveLossScaleOptimizer(your_optimizer)`."
        )
    return found
