"""Has XLA compute a float32 operand anew in each kernel that reads it.

An operand is read to measure it, to narrow it, and by the backward pass. XLA stores a tensor that
has so many readers, at twice the bytes of the float16 results that it comes from. So each reader
gets a copy of the ops since those results, and XLA fuses a copy into its only reader.

A copy has the value of its original. What is copied decides the cost, never the result.
"""

from __future__ import annotations

import enum
import functools

import tensorflow as tf

from tf_mixed import finite
from tf_mixed.autocasting.fusion import clusters
from tf_mixed.compat import tf_graphs
from tf_mixed.graph import op_types, walk

# The name of the op that multiplies a product's result by an inverse scale. Copies begin there.
UNSCALED = "tf_mixed_unscaled"

_ORIGINAL = "_tf_mixed_original"  # the attribute of a copy
_RENAMING = frozenset({"Identity", "IdentityN", "PreventGradient", "Reshape", "StopGradient"})
_FUSED = op_types.FUSIBLE | _RENAMING | {"Softmax", "Sum"}  # a sum only if it keeps the size
# The bytes that a copy may read for each entry of the operand. A stored tensor costs 4 to read, and
# the operand itself another 4 to write. The rest is slack for broadcast inputs, such as biases.
_MOST_BYTES, _MOST_BYTES_FOR_OPERAND = 5.0, 8.5
_DEEPEST = 48  # keeps tracing linear in the length of a residual stream


class Reader(enum.IntEnum):
    """XLA merges the copies for the same reader, as of an input to several products."""

    FORWARD_NORM = enum.auto()
    FORWARD_PRODUCT = enum.auto()
    GRADIENT_NORM = enum.auto()
    GRADIENT_PRODUCT = enum.auto()
    SUMMED_GRADIENT_PRODUCT = enum.auto()
    PEAK = enum.auto()


# Each pair is the reader that measures an operand, and the one that narrows it.
OF_FORWARD = (Reader.FORWARD_NORM, Reader.FORWARD_PRODUCT)
OF_GRADIENT = (Reader.GRADIENT_NORM, Reader.GRADIENT_PRODUCT)


def unscaled(product: tf.Tensor, inverse_scale: tf.Tensor) -> tf.Tensor:
    """A float16 product's float32 value. `per_layer/backward/casts.py` explains the signs."""
    is_fused = clusters.will_be_fused()
    wide = -tf.cast(-product, tf.float32) if is_fused else tf.cast(product, tf.float32)
    return tf.multiply(wide, inverse_scale, UNSCALED)


def follows_row_sum(tensor: tf.Tensor, depth: int = 8) -> bool:
    """Whether it is a few fused ops away from a softmax, a normalization or their gradients."""
    op = tensor.op
    if op.type in ("Mean", "Sum"):
        return bool(tensor.shape[-1:] == [1] != op.inputs[0].shape[-1:])
    if op.type == "Softmax" or not depth or _is_unscaled(tensor) or op.type not in _FUSED:
        return bool(op.type == "Softmax")
    depth -= op.type not in _RENAMING
    return any(follows_row_sum(given, depth) for given in _inputs(tensor))


def suits_device() -> bool:
    """For a CPU, XLA would go on to copy a whole residual stream into each layer's kernels."""
    return not finite.on_cpu()


def copy_for(reader: Reader, operand: tf.Tensor, number: int = 0) -> tf.Tensor:
    """A reader may ask for several copies, by `number`."""
    is_fused = clusters.will_be_fused() and operand.graph is tf_graphs.current_graph()
    if not (is_fused and suits_device()):
        return operand
    return _Copier(reader + number * len(Reader), operand).copy(operand)


def original_of(op: tf.Operation) -> tf.Operation:
    """The op itself, unless `copy_for` has made it."""
    return getattr(op.outputs[0], _ORIGINAL, op)


def copy_for_branch(operand: tf.Tensor, outer: tf.Graph) -> tf.Tensor:
    """XLA stores whatever a branch reads of the graph around it, even if it is never taken."""
    if not (clusters.will_be_fused() and tf.is_symbolic_tensor(operand) and operand.graph == outer):
        return operand
    fused = _Copier(0, operand).fused

    @functools.cache
    def copy(name: str, is_widening: bool = False) -> tf.Tensor:
        tensor = operand.graph.get_tensor_by_name(name)
        op, is_unscaled = tensor.op, _is_unscaled(tensor)
        if not (is_unscaled or name in fused or (is_widening and op.type in ("Cast", "Neg"))):
            return tensor
        widens = is_unscaled or (is_widening and op.type == "Neg")
        inputs = [copy(x.name, widens and not i) for i, x in enumerate(_inputs(tensor))]
        if op.type in ("IdentityN", "PreventGradient"):
            return inputs[0]
        return tf_graphs.copy_op(op, inputs, []).outputs[0]

    return copy(operand.name)


class _Copier:
    def __init__(self, reader: int, operand: tf.Tensor) -> None:
        self.reader, self.entries = reader, _entries(operand)
        self.reads: dict[str, dict[str, int]] = {}  # the stored tensors behind each, with bytes
        self.fused: set[str] = set()
        self.copies: dict[str, tf.Tensor] = {}
        self._plan(operand, _MOST_BYTES_FOR_OPERAND, _DEEPEST)

    def _plan(
        self, tensor: tf.Tensor, most_bytes: float, depth: int, entries: int = 0
    ) -> dict[str, int]:
        """`entries` is known from a later tensor that only renames this one."""
        name, entries = tensor.name, max(entries, _entries(tensor))
        if name in self.reads:
            return self.reads[name]
        size = tf.float16.size if _is_unscaled(tensor) else tensor.dtype.size
        self.reads[name] = {name: entries * size}
        if depth and not _is_unscaled(tensor) and self._fuses(tensor, entries):
            renames = tensor.op.type in _RENAMING
            next_most = most_bytes if renames else _MOST_BYTES
            reads: dict[str, int] = {}
            for given in _inputs(tensor):
                known = entries if renames and given.dtype == tensor.dtype else 0
                reads |= self._plan(given, next_most, depth - 1, known)
            if sum(reads.values()) <= most_bytes * self.entries:
                self.reads[name] = reads
                self.fused.add(name)
        return self.reads[name]

    def _fuses(self, tensor: tf.Tensor, entries: int) -> bool:
        op = tensor.op
        if op.type not in _FUSED or tensor.dtype not in (tf.float32, tf.bool):
            return False
        # The gradient of a broadcast is a sum, even where nothing was broadcast.
        least = _entries(op.inputs[0]) if op.type == "Sum" else self.entries / 8
        return tensor.shape.rank is None or entries >= least

    def copy(self, tensor: tf.Tensor) -> tf.Tensor:
        if tensor.name not in self.copies:
            self.copies[tensor.name] = self._new_copy(tensor)
        return self.copies[tensor.name]

    def _new_copy(self, tensor: tf.Tensor) -> tf.Tensor:
        op = tensor.op
        # A measured product has two inverse scales, with a negation between them.
        if _is_unscaled(tensor) and _is_unscaled(first := op.inputs[0].op.inputs[0]):
            return -self.copy(first) * op.inputs[1]
        if _is_unscaled(tensor):
            # This maximum changes nothing. Its constant differs by reader, which defeats XLA's CSE.
            return op.inputs[0] * tf.maximum(op.inputs[1], -float(self.reader))
        originals = _inputs(tensor) if tensor.name in self.fused else []
        inputs = list(map(self.copy, originals))
        if all(new is old for new, old in zip(inputs, originals, strict=True)):
            return tensor
        if op.type in ("IdentityN", "PreventGradient"):
            return inputs[0]
        with op.graph.name_scope(None):  # keep the op's own scope, which `is_self_scaled` reads
            (copy,) = tf_graphs.copy_op(op, inputs, op.control_inputs).outputs
        setattr(copy, _ORIGINAL, op)
        return copy


def _is_unscaled(tensor: tf.Tensor) -> bool:
    return tensor.op.type == "Mul" and tensor.op.name.rpartition("/")[2].startswith(UNSCALED)


def _inputs(tensor: tf.Tensor) -> list[tf.Tensor]:
    inputs = list(tensor.op.inputs)
    return [inputs[tensor.value_index]] if tensor.op.type == "IdentityN" else inputs


def _entries(tensor: tf.Tensor) -> int:
    """An estimate. A flattened batch has one unknown length, which stands for several."""
    guess = 1 if tensor.shape.rank is None else walk.estimated_size(tensor)
    is_flattened = tensor.op.type == "Reshape" and not tensor.shape.is_fully_defined()
    return max(guess, _entries(tensor.op.inputs[0])) if is_flattened else guess
