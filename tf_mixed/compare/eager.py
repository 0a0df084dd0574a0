"""x"""

from __future__ import annotations

import contextlib
import functools
import inspect
import threading
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf
from tensorflow.python.distribute import distribute_lib
from tensorflow.python.eager.polymorphic_function import polymorphic_function
from tensorflow.python.ops import gen_random_ops, gen_stateless_random_ops_v2, resource_variable_ops

from tf_mixed import scopes
from tf_mixed.compat import tf_tapes


def functions_run_eagerly() -> contextlib.AbstractContextManager[None]:
    """Runs this thread's `tf.function`s eagerly. Compiled ones stay so: only XLA has some ops."""
    kind, thread = polymorphic_function.Function, threading.get_ident()
    original = kind._run_functions_eagerly

    def can_be_eager(function: Any) -> bool:
        """Vectorization needs the graph of its own function."""
        module = getattr(function.python_function, "__module__", None) or ""
        return not (function._jit_compile or ".parallel_for." in module)

    is_eager = property(
        lambda f: original.fget(f) or (threading.get_ident() == thread and can_be_eager(f))
    )
    return scopes.patched(kind, "_run_functions_eagerly", is_eager)


@contextlib.contextmanager
def variables_restored() -> Iterator[None]:
    """Takes back what this thread writes eagerly to TensorFlow's variables in a block.

    Each write asks for the variable's handle. A value that is read then is not copied.
    """
    kind, thread = resource_variable_ops.BaseResourceVariable, threading.get_ident()
    original, saved = kind.handle, dict[int, tuple[tf.Tensor, tf.Tensor]]()

    def handle(variable: Any) -> Any:
        found = original.fget(variable)
        is_new = threading.get_ident() == thread and id(found) not in saved
        if is_new and tf.executing_eagerly() and tf.raw_ops.VarIsInitializedOp(resource=found):
            with tf_tapes.not_recorded():
                saved[id(found)] = (
                    found,
                    tf.raw_ops.ReadVariableOp(resource=found, dtype=variable.dtype),
                )
        return found

    try:
        with scopes.patched(kind, "handle", property(handle)):
            yield
    finally:
        for resource, value in saved.values():
            tf.raw_ops.AssignVariableOp(resource=resource, value=value)


def on_first_replica() -> contextlib.AbstractContextManager[object]:
    """Has a strategy's variables stand for their first copies, even in the strategy's scope."""
    manager: contextlib.AbstractContextManager[object] = distribute_lib.UpdateContext(0)
    return manager if tf.distribute.in_cross_replica_context() else contextlib.nullcontext()


_RANDOM_OPS = (
    (gen_random_ops, "random_uniform", "uniform"),
    (gen_random_ops, "random_standard_normal", "normal"),
    (gen_random_ops, "truncated_normal", "truncated"),
    (gen_stateless_random_ops_v2, "stateless_random_uniform_v2", "uniform"),
    (gen_stateless_random_ops_v2, "stateless_random_normal_v2", "normal"),
    (gen_stateless_random_ops_v2, "stateless_truncated_normal_v2", "truncated"),
)


@contextlib.contextmanager
def random_ops_by(draw: Callable[[str, Any, tf.DType], tf.Tensor]) -> Iterator[None]:
    """Has `draw(distribution, shape, dtype)` stand in for this thread's eager random floats."""
    thread = threading.get_ident()

    def diverted(original: Any, distribution: str, *args: Any, **kwargs: Any) -> tf.Tensor:
        if threading.get_ident() != thread or not tf.executing_eagerly():
            return original(*args, **kwargs)
        given = inspect.signature(original).bind(*args, **kwargs).arguments
        return draw(distribution, given["shape"], given.get("dtype", tf.float32))

    with contextlib.ExitStack() as stack:
        for module, name, distribution in _RANDOM_OPS:
            original = getattr(module, name)
            function = functools.partial(diverted, original, distribution)
            functools.update_wrapper(function, original)  # a nested block reads the signature
            stack.enter_context(scopes.patched(module, name, function))
        yield
