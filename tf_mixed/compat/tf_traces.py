"""x"""

from __future__ import annotations

import contextlib
import contextvars
import functools
import itertools
import sys
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import keras
import keras.src.ops
import tensorflow as tf
from tensorflow.core.function.polymorphism import function_cache
from tensorflow.python.eager.polymorphic_function import concrete_function, function_context

from tf_mixed import scopes


def without_retracing() -> contextlib.AbstractContextManager[None]:
    """Hides new variables from a `tf.function`, which would trace again. Needs `tf.init_scope`."""
    graph = tf.compat.v1.get_default_graph()
    creators = [
        (priority, creator)
        for priority, creator in graph._variable_creator_stack
        if getattr(creator, "__name__", "") != "variable_capturing_scope"
    ]
    return scopes.patched(graph, "_variable_creator_stack", creators)


_TRACE_KEYS = contextvars.ContextVar[frozenset[Hashable]]("trace_keys", default=frozenset())


def traced_as(key: Hashable) -> contextlib.AbstractContextManager[None]:
    """Has each `tf.function` that is called meanwhile keep separate traces for `key`."""
    _key_traces()
    return scopes.assigned(_TRACE_KEYS, _TRACE_KEYS.get() | {key})


_GENERATIONS = itertools.count(1)
_generation = [0]


def retrace_all_functions() -> None:
    """Has every `tf.function` of the process be traced anew when it is next called."""
    _key_traces()
    _generation[0] = next(_GENERATIONS)


@contextlib.contextmanager
def traces_kept() -> Iterator[None]:
    """After this block, functions have their old traces again, despite `retrace_all_functions`."""
    before = _generation[0]
    try:
        yield
    finally:
        _generation[0] = before


@functools.cache
def _key_traces() -> None:
    original = function_context.make_function_context

    def with_keys(*args: Any, **kwargs: Any) -> Any:
        found, keys = original(*args, **kwargs), _TRACE_KEYS.get()
        extended = found._replace(context=(found.context, keys, _generation[0]))
        return extended if keys or _generation[0] else found

    function_context.make_function_context = with_keys


# The attributes of a variable's handle, and that of a trace. Dates count the changes.
_CHANGED, _IS_REPLACED, _TRACED = "_tf_mixed_changed", "_tf_mixed_replaced", "_tf_mixed_traced"
_latest_change = [0]


def retrace_users_of(variables: Sequence[keras.Variable]) -> None:
    """Has each `tf.function` that reads one of them be traced anew when it is next called."""
    _note_change(variables, _CHANGED, _latest_change[0] + 1)


def set_replaced(variable: keras.Variable, is_replaced: bool) -> None:
    """No trace is called again that reads the TensorFlow variable which is behind it now."""
    _note_change([variable], _IS_REPLACED, is_replaced)


def _note_change(variables: Sequence[keras.Variable], name: str, value: int) -> None:
    _drop_stale_traces()
    for handle in (h for variable in variables for h in _handles(variable_behind(variable))):
        setattr(handle, name, value)
    _latest_change[0] += 1


def _handles(variable: tf.Variable) -> list[tf.Tensor]:
    with tf.init_scope():
        return [copy.handle for copy in getattr(variable, "values", [variable])]


@functools.cache
def _drop_stale_traces() -> None:
    lookup, add = function_cache.FunctionCache.lookup, function_cache.FunctionCache.add

    def add_with_date(cache: Any, trace: Any, context: Any = None) -> None:
        vars(trace)[_TRACED] = (_latest_change[0], None)
        add(cache, trace, context)

    def is_stale(trace: Any) -> bool:
        traced, checked = vars(trace).get(_TRACED, (0, None))
        for handle in trace.graph.external_captures if checked != _latest_change[0] else ():
            if getattr(handle, _CHANGED, 0) > traced or getattr(handle, _IS_REPLACED, False):
                return True
        vars(trace)[_TRACED] = (traced, _latest_change[0])
        return False

    def lookup_fresh(cache: Any, function_type: Any, context: Any = None) -> Any:
        while (trace := lookup(cache, function_type, context)) is not None and is_stale(trace):
            if not cache.delete(trace.function_type, context):
                return None
        return trace

    function_cache.FunctionCache.lookup = lookup_fresh
    function_cache.FunctionCache.add = add_with_date


def variable_behind(variable: keras.Variable) -> tf.Variable:
    """TensorFlow's variable, whatever scope is open."""
    return variable._value


# These call the trace that a `tf.function` has just chosen, or the gradient of a function.
_CALLERS_OF_TRACES = frozenset(
    {"call_function", "_call", "_backward_function_wrapper", "_rewrite_forward_and_call_backward"}
)


def after_function_calls(note: Callable[[tf.Graph, bool], None]) -> None:
    """Calls `note(graph, is_frozen)` after each call of a traced function.

    It is frozen if `traced_as` has no effect on it, as on a concrete or a loaded function.
    """
    original = concrete_function.ConcreteFunction._call_flat

    def call_flat(function: Any, *args: Any, **kwargs: Any) -> Any:
        outputs = original(function, *args, **kwargs)
        note(function.graph, sys._getframe(1).f_code.co_name not in _CALLERS_OF_TRACES)
        return outputs

    concrete_function.ConcreteFunction._call_flat = call_flat
