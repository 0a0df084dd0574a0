"""Runs a model eagerly, with the same noise each time, and takes back what it writes to variables.

This is for runs that must see each layer and each op, under many policies, and so would each need
a trace of their own. Any other run beside float32 is an `isolated.Program`.
"""

from __future__ import annotations

import contextlib
import contextvars
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.distribute import distribute_lib

from tf_mixed import scopes
from tf_mixed.compat import patches, tf_tapes

_DISTRIBUTIONS = {
    **dict.fromkeys(("RandomUniform", "StatelessRandomUniformV2"), "uniform"),
    **dict.fromkeys(("RandomStandardNormal", "StatelessRandomNormalV2"), "normal"),
    **dict.fromkeys(("TruncatedNormal", "StatelessTruncatedNormalV2"), "truncated"),
}
# Each is None in the threads, and at the times, that the patches below do not serve.
_NOISE = contextvars.ContextVar[np.random.Generator | None]("noise", default=None)
Saved = dict[int, tuple[tf.Tensor, tf.Tensor]]  # each variable's handle and value
_SAVED = contextvars.ContextVar[Saved | None]("saved", default=None)


@contextlib.contextmanager
def repeatable() -> Iterator[None]:
    """Runs `tf.function`s eagerly, and has random ops draw alike in every run and float type."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(patches.installed(patches.RUNS_EAGERLY, _eager_in_a_run))
        for op_type, distribution in _DISTRIBUTIONS.items():
            wrap = functools.partial(_fixed_in_a_run, distribution)
            stack.enter_context(patches.installed(op_type, wrap))
        stack.enter_context(scopes.assigned(_NOISE, np.random.default_rng(0)))
        yield


@contextlib.contextmanager
def without_effects() -> Iterator[None]:
    """Also `repeatable`. A stateless scope misses TensorFlow's own variables."""
    with variables_restored(), on_first_replica(), repeatable():
        yield


def _eager_in_a_run(original: property) -> property:
    def is_eager(function: Any) -> bool:
        if original.__get__(function) or _NOISE.get() is None:
            return bool(original.__get__(function))
        # Only XLA has some ops, and vectorization needs the graph of its own function.
        module = getattr(function.python_function, "__module__", None) or ""
        return not (function._jit_compile or ".parallel_for." in module)  # noqa: SLF001

    return property(is_eager)


def _fixed_in_a_run(distribution: str, original: Callable[..., tf.Tensor]) -> Any:
    @tf.autograph.experimental.do_not_convert
    def draw(*args: Any, **kwargs: Any) -> tf.Tensor:
        if (noise := _NOISE.get()) is None or not tf.executing_eagerly():
            return original(*args, **kwargs)
        given = inspect.signature(original).bind(*args, **kwargs).arguments
        size, dtype = tuple(np.asarray(given["shape"], "int64")), given.get("dtype", tf.float32)
        if distribution == "uniform":  # on float16's grid, so that none rounds to 0 or to 1
            return tf.constant((noise.integers(0, 1024, size) + 0.5) / 1024, dtype)
        values = noise.standard_normal(size)
        return tf.constant(np.fmod(values, 2) if distribution == "truncated" else values, dtype)

    return draw


@contextlib.contextmanager
def variables_restored() -> Iterator[None]:
    """Takes back what this thread writes eagerly to TensorFlow's variables in a block."""
    with variables_saved() as saved:
        try:
            yield
        finally:
            restore(saved)


@contextlib.contextmanager
def variables_saved() -> Iterator[Saved]:
    """Yields the values that those variables had before the block, as this thread uses them."""
    saved, outer = Saved(), _SAVED.get()
    try:
        with patches.installed(patches.VARIABLE_HANDLE, _saving), scopes.assigned(_SAVED, saved):
            yield saved
    finally:
        if outer is not None:
            outer.update({key: value for key, value in saved.items() if key not in outer})


def restore(saved: Saved) -> None:
    for resource, value in saved.values():
        tf.raw_ops.AssignVariableOp(resource=resource, value=value)


@contextlib.contextmanager
def set_back_to(saved: Saved) -> Iterator[None]:
    """Those variables have their earlier values in the block, and their present ones after it."""
    present = {key: (handle, _read(handle, x.dtype)) for key, (handle, x) in saved.items()}
    restore(saved)
    try:
        yield
    finally:
        restore(present)


def _read(handle: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
    with tf_tapes.not_recorded():
        return tf.raw_ops.ReadVariableOp(resource=handle, dtype=dtype)


def _saving(original: property) -> property:
    """Each write asks for the variable's handle. A value that is read then is not copied."""

    def handle(variable: Any) -> Any:
        found, saved = original.__get__(variable), _SAVED.get()
        if saved is None or id(found) in saved or not tf.executing_eagerly():
            return found
        if tf.raw_ops.VarIsInitializedOp(resource=found):
            saved[id(found)] = (found, _read(found, variable.dtype))
        return found

    return property(handle)


def on_first_replica() -> contextlib.AbstractContextManager[object]:
    """Has a strategy's variables stand for their first copies, even in the strategy's scope."""
    manager: contextlib.AbstractContextManager[object] = distribute_lib.UpdateContext(0)
    return manager if tf.distribute.in_cross_replica_context() else contextlib.nullcontext()
