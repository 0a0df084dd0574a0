"""What a traced tensor is made of: parameters alone, or inputs that nothing has normalized."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Container

import numpy as np
import tensorflow as tf

from tf_mixed.compat import tf_graphs
from tf_mixed.graph import op_types, self_scaled

_MOST_OPS = 128  # behind a parameter
_BOUNDED = frozenset({"Cos", "Erf", "Relu6", "Sigmoid", "Sin", "Softmax", "Tanh"})
_LARGE = 2.0**10  # a constant that may stand for padding
_ROOTS = frozenset({"Pow", "Rsqrt", "Sqrt"})
_BETWEEN = op_types.LAYOUT | {"AddV2", "Cast", "Maximum", "Mul", "Reciprocal", "Sub"}
_MOMENTS = op_types.LAYOUT | {"Cast", "Mean", "Neg", "Pow", "Square", "SquaredDifference"}
_ARE_RAW = weakref.WeakKeyDictionary[tf.Graph, dict[str, bool]]()  # by the name of an op


def is_parameter(tensor: tf.Tensor) -> bool:
    """Whether it is made of variables and small constants alone, by any ops."""
    if not tf.is_symbolic_tensor(tensor):
        return False
    ops = [tensor.op]
    for op in ops:
        is_table = op.type == "Const" and op.outputs[0].shape.rank > 1
        if is_table or _is_source(op) or op.type == "ResourceGather" or len(ops) > _MOST_OPS:
            return False
        ops += [given.op for given in _inputs(op) if given.op not in ops]
    return any(op.type == "ReadVariableOp" for op in ops)


def is_raw(tensor: tf.Tensor) -> bool:
    """Whether huge values, such as padding, can reach it unchecked. In eager code any can."""
    if not tf.is_symbolic_tensor(tensor):
        return True
    pending, known = [tensor.op], _ARE_RAW.setdefault(tensor.graph, {})
    while pending:
        op = pending[-1]
        is_checked = op.type in _BOUNDED or _normalizes(op)
        earlier = [] if is_checked else [x.op for x in _inputs(op) if x.dtype.is_floating]
        if unknown := [other for other in earlier if other.name not in known]:
            pending += unknown
            continue
        is_origin = _is_source(op) or op.type in op_types.BLOCKS or op.type == "Exp"
        is_origin |= op.type == "Cast" and op.inputs[0].dtype in (tf.int32, tf.int64)
        is_origin |= op.type == "Const" and bool(np.any(abs(_value_of(op)) > _LARGE))
        known[pending.pop().name] = is_origin or any(known[other.name] for other in earlier)
    return known[tensor.op.name]


def _value_of(op: tf.Operation) -> np.ndarray:
    return np.asarray(tf.make_ndarray(op.get_attr("value")), "float32")


def _inputs(op: tf.Operation) -> list[tf.Tensor]:
    """For a product of `autocast`, its own inputs and not the ops that narrow them."""
    if op.type == "IdentityN" and self_scaled.is_self_scaled(op):
        return [given for given in op.inputs[1:4] if not _is_saved(given)]
    return list(op.inputs)


def _is_saved(tensor: tf.Tensor) -> bool:
    return bool(tensor.op.type == "StopGradient" and self_scaled.is_self_scaled(tensor.op))


def _is_source(op: tf.Operation) -> bool:
    if op.type == "Placeholder":
        return bool(op.outputs[0].dtype != tf.resource)
    return tf_graphs.is_stateful(op) and op.type not in ("ReadVariableOp", "ResourceGather")


def _normalizes(op: tf.Operation) -> bool:
    """Whether it divides a tensor by its own root mean square. One under a mask does not count."""
    if op.type not in ("Mul", "RealDiv"):
        return False
    for data, factor in (op.inputs, op.inputs[::-1]):
        # The root may have been multiplied by a parameter, but by nothing else.
        roots = _nearby(factor, _ROOTS, _with_parameter)
        means = (mean for root in roots for mean in _nearby(root.inputs[0], ["Mean"], bool))
        if any(_base_of(mean.inputs[0]) is _base_of(data) for mean in means):
            return True
    return False


def _base_of(tensor: tf.Tensor) -> tf.Tensor:
    """What it is a centred form, a square or a mean of."""
    op = tensor.op
    is_square = op.type == "Mul" and op.inputs[0] is op.inputs[1]
    is_centred = op.type == "Sub" and bool(_nearby(op.inputs[1], ["Mean"], bool))
    return _base_of(op.inputs[0]) if op.type in _MOMENTS or is_square or is_centred else tensor


def _with_parameter(op: tf.Operation) -> bool:
    return len(op.inputs) < 2 or op.type in op_types.LAYOUT or any(map(is_parameter, op.inputs))


def _nearby(
    tensor: tf.Tensor, types: Container[str], passes: Callable[[tf.Operation], bool], depth: int = 6
) -> list[tf.Operation]:
    op = tensor.op
    if op.type in types:
        return [op]
    earlier = op.inputs if depth and op.type in _BETWEEN else ()
    found = [x for given in earlier for x in _nearby(given, types, passes, depth - 1)]
    return found if found and passes(op) else []
