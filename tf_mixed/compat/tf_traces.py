"""Decides when a `tf.function` is traced anew. Only one that uses what has changed ever is."""

from __future__ import annotations

import contextlib
import contextvars
import functools
import itertools
import weakref
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import keras
import tensorflow as tf
from tensorflow.python.eager.polymorphic_function import function_context
from tensorflow.python.framework import ops

from tf_mixed import scopes, transactions
from tf_mixed.compat import patches, tf_graphs

_KEYS = contextvars.ContextVar[frozenset[Hashable]]("trace_keys", default=frozenset())
# The attributes of a captured tensor or a `Version`, and that of a trace. Dates count the changes.
_CHANGED, _IS_REPLACED, _TRACED = "_tf_mixed_changed", "_tf_mixed_replaced", "_tf_mixed_traced"
_DATES = itertools.count(1)
_latest_change = 0


class Version:
    """Stands for something in Python that shapes a trace. It keeps no layer alive."""


_VERSIONS = weakref.WeakKeyDictionary[tf.Graph, set[Version]]()  # that each trace depends on


def without_retracing() -> contextlib.AbstractContextManager[None]:
    """Hides new variables from a `tf.function`, which would trace again. Needs `tf.init_scope`."""
    graph = tf.compat.v1.get_default_graph()
    creators = [
        (priority, creator)
        for priority, creator in graph._variable_creator_stack
        if getattr(creator, "__name__", "") != "variable_capturing_scope"
    ]
    return scopes.patched(graph, "_variable_creator_stack", creators)


def traced_as(key: Hashable) -> contextlib.AbstractContextManager[None]:
    """Has each `tf.function` that is called meanwhile keep separate traces for `key`."""
    patches.install(patches.TRACE_CONTEXT, _with_keys)
    return scopes.assigned(_KEYS, _KEYS.get() | {key})


def _with_keys(original: Any) -> Any:
    def context(*args: Any, **kwargs: Any) -> Any:
        found, keys = original(*args, **kwargs), _KEYS.get()
        return found._replace(context=(found.context, keys)) if keys else found

    return context


def depend_on(versions: Iterable[Version]) -> None:
    """Ties the function that is being traced to them, and so each one that calls it."""
    _install()
    if (graph := tf_graphs.function_graph()) is not None:
        _VERSIONS.setdefault(graph, set()).update(versions)


def retrace_users_of(sources: Iterable[Any]) -> None:
    """Has each `tf.function` that reads one of these variables or tensors be traced anew."""
    _mark(sources, _CHANGED, next(_DATES))


def note_replacement(old: Any, new: Any) -> None:
    """No trace that holds `old`, a `tf.Variable` or a `Version`, is called again."""
    _mark([old], _IS_REPLACED, True)
    transactions.on_undo(_mark, [old], _IS_REPLACED, False)
    transactions.on_undo(_mark, [new], _IS_REPLACED, True)


def _mark(sources: Iterable[Any], name: str, value: int) -> None:
    global _latest_change
    _install()
    for source in sources:
        for held in _as_traces_hold(source):
            setattr(held, name, value)
    _latest_change = next(_DATES)


def _as_traces_hold(source: Any) -> list[Any]:
    if isinstance(source, keras.Variable):
        source = source._value
    if not isinstance(source, tf.Variable):
        return [source]
    with tf.init_scope():
        return [copy.handle for copy in getattr(source, "values", [source])]


def is_stale(trace: Any) -> bool:
    traced, checked = vars(trace).get(_TRACED, (0, None))
    if checked == (now := _latest_change):
        return False
    for held in (*trace.graph.external_captures, *_VERSIONS.get(trace.graph, ())):
        if getattr(held, _CHANGED, 0) > traced or getattr(held, _IS_REPLACED, False):
            return True
    vars(trace)[_TRACED] = (traced, now)
    return False


class Repeated:
    """A `tf.function` of one batch. For a batch like the last two, it calls their trace at once.

    TensorFlow's own search for that trace takes about as long as a small step.
    """

    def __init__(self, function: Callable[[Any], Any]) -> None:
        self._function = tf.function(function, autograph=False, reduce_retracing=True)
        self.get_concrete_function = self._function.get_concrete_function
        self._kind: Any = None
        self._trace: Any = None

    def __call__(self, batch: Any) -> Any:
        tensors = [x for x in tf.nest.flatten(batch) if x is not None]
        is_plain = tf.executing_eagerly() and all(type(x) is ops.EagerTensor for x in tensors)
        if not is_plain or tf.config.functions_run_eagerly():
            return self._function(batch)
        types = tf.nest.map_structure(lambda x: x is None or (x.dtype, x._shape_tuple()), batch)
        if (kind := (function_context.make_function_context(), types)) != self._kind:
            self._kind, self._trace = kind, None
            return self._function(batch)
        if self._trace is None or is_stale(self._trace):
            self._trace = self.get_concrete_function(batch)
        return self._trace._call_flat(tensors, self._trace.captured_inputs)


def _hand_on_versions(trace: Any) -> None:
    if versions := _VERSIONS.get(trace.graph):
        depend_on(versions)


@functools.cache
def _install() -> None:
    def with_date(add: Any) -> Any:
        def add_with_date(cache: Any, trace: Any, context: Any = None) -> None:
            vars(trace)[_TRACED] = (_latest_change, None)
            _hand_on_versions(trace)
            add(cache, trace, context)

        return add_with_date

    def without_stale(lookup: Any) -> Any:
        def lookup_fresh(cache: Any, function_type: Any, context: Any = None) -> Any:
            if (trace := lookup(cache, function_type, context)) is not None and is_stale(trace):
                # Drop those for other shapes too, or the new trace would be generalized to them.
                for (own_context, own_type), other in list(cache._primary.items()):
                    if other is trace or (own_context == context and is_stale(other)):
                        cache.delete(own_type, own_context)
                trace = lookup(cache, function_type, context)
            if trace is not None:
                _hand_on_versions(trace)
            return trace

        return lookup_fresh

    def until_fresh(define: Any) -> Any:
        def define_fresh(*args: Any, **kwargs: Any) -> Any:
            """A trace may itself replace a weight that it has read."""
            trace = define(*args, **kwargs)
            return define(*args, **kwargs) if is_stale(trace) else trace

        return define_fresh

    patches.install(patches.DEFINE_FUNCTION, until_fresh)
    patches.install(patches.CACHE_ADD, with_date)
    patches.install(patches.CACHE_LOOKUP, without_stale)
