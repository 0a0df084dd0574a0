"""Diverts each call for a product to a handler, while one is active.

Eager execution has no graph to rewrite, so TensorFlow's functions for these ops are wrapped, once.
Without a handler in the current thread, a wrapper only calls the original.
"""

from __future__ import annotations

import contextlib
import contextvars
import functools
import inspect
import sys
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from tf_mixed import finite, floats, scopes
from tf_mixed.autocasting.fusion import clusters
from tf_mixed.autocasting.products import callers
from tf_mixed.autocasting.products.callers import Requester
from tf_mixed.compat import patches, tf_traces
from tf_mixed.graph.call import Call
from tf_mixed.graph.op_types import PRODUCTS


def run(call: Call, operands: Sequence[tf.Tensor] | None = None) -> tf.Tensor:
    """TensorFlow's own op, on the given operands or on those of the call."""
    operands = call.operands if operands is None else operands
    # A card sums in float32 and rounds once. A CPU's own kernels are slow, and some sum in float16.
    if operands[0].dtype == tf.float16 and finite.on_cpu() and not clusters.will_be_fused():
        return tf.cast(run(call, [tf.cast(x, tf.float32) for x in operands]), tf.float16)
    given = dict(zip(call.positions, operands, strict=True))
    inputs = [given.get(position, value) for position, value in enumerate(call.inputs)]
    result_type = {"Tout": operands[0].dtype} if call.op_type == "BatchMatMulV3" else {}
    arguments = [inputs] if call.op_type == "Einsum" else inputs
    function = _originals()[call.op_type]
    return function(*arguments, **call.attributes | result_type, name=call.name)


class Handler(NamedTuple):
    multiply: Callable[[Call, Requester], tf.Tensor]  # stands in for each float32 product
    # Learns of each product of other types, by its op and its operands, once that has run.
    note: Callable[[str, Sequence[tf.Tensor]], None] = lambda *_: None
    # Learns of each traced function that is called, and whether its trace is frozen: that of a
    # concrete or a loaded function was made without this handler.
    note_function: Callable[[tf.Graph, bool], None] = lambda *_: None


# These call the trace that a `tf.function` has just chosen, or the gradient of a function.
_CALLERS_OF_TRACES = frozenset(
    {"call_function", "_call", "_backward_function_wrapper", "_rewrite_forward_and_call_backward"}
)
_HANDLER = contextvars.ContextVar[Handler | None]("handler", default=None)


@contextlib.contextmanager
def handled_by(handler: Handler, key: Hashable) -> Iterator[None]:
    """Diverts products. A `tf.function` that is called meanwhile is traced per `key`."""
    _originals()
    with scopes.assigned(_HANDLER, handler), tf_traces.traced_as(key):
        yield


def is_handled() -> bool:
    return _HANDLER.get() is not None


def divert_op(op: tf.Operation) -> tf.Tensor | None:
    """The handler's result, if `op` is a float32 product that was made without its function."""
    if (handler := _HANDLER.get()) is None or op.type not in PRODUCTS:
        return None
    is_diverted = _is_in_float32(call := Call.of(op))
    return handler.multiply(call, Requester.TRANSFORMATION) if is_diverted else None


@functools.cache
def _originals() -> dict[str, Callable[..., tf.Tensor]]:
    """Wraps the functions when it is first called."""
    patches.install(patches.FUNCTION_CALL, _noting_calls)
    return {name: patches.install(name, functools.partial(_wrapped, name)) for name in PRODUCTS}


def _noting_calls(original: Callable[..., Any]) -> Callable[..., Any]:
    def call_flat(function: Any, *args: Any, **kwargs: Any) -> Any:
        outputs = original(function, *args, **kwargs)
        if (handler := _HANDLER.get()) is not None:
            is_frozen = sys._getframe(1).f_code.co_name not in _CALLERS_OF_TRACES  # noqa: SLF001
            handler.note_function(function.graph, is_frozen)
        return outputs

    return call_flat


def _wrapped(op_type: str, function: Callable[..., Any]) -> Callable[..., Any]:
    signature = inspect.signature(function)

    @tf.autograph.experimental.do_not_convert
    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if (handler := _HANDLER.get()) is None:
            return function(*args, **kwargs)
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        requester = callers.requester(sys._getframe(1))  # noqa: SLF001
        return _divert(handler, op_type, function, bound.arguments, requester)

    return wrapper


def _divert(
    handler: Handler,
    op_type: str,
    function: Callable[..., Any],
    arguments: dict[str, Any],
    requester: Requester,
) -> tf.Tensor:
    attributes = dict(arguments)
    count = 1 if op_type == "Einsum" else 3 if "Backprop" in op_type else 2
    inputs = [attributes.pop(name) for name in list(attributes)[:count]]
    inputs = list(inputs[0]) if op_type == "Einsum" else inputs
    name = attributes.pop("name")
    if op_type == "Einsum" and len(inputs) != 2:
        return function(**arguments)
    call = Call(op_type, inputs, attributes, name)
    if not _is_in_float32(call):
        result = function(**arguments)
        if requester is not Requester.TRANSFORMATION:
            handler.note(op_type, _as_tensors(call.operands))
        return result
    for position, operand in zip(call.positions, _as_tensors(call.operands), strict=True):
        inputs[position] = operand
    return handler.multiply(call, requester)


def _is_in_float32(call: Call) -> bool:
    if call.op_type == "Einsum" and len(call.inputs) != 2:
        return False
    is_float32 = set(_tensor_types(call.operands)) == {tf.float32}
    return is_float32 and call.attributes.get("Tout", tf.float32) == tf.float32


def _tensor_types(operands: Sequence[Any]) -> list[tf.DType]:
    return [value.dtype for value in map(floats.backend_value, operands) if tf.is_tensor(value)]


def _as_tensors(operands: Sequence[Any]) -> list[tf.Tensor]:
    """TensorFlow gives an array or a list the type of the tensor beside it."""
    hint = next(iter(_tensor_types(operands)), None)
    values = map(floats.backend_value, operands)
    return [tf.convert_to_tensor(v, None if tf.is_tensor(v) else hint) for v in values]
