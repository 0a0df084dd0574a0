"""Writes the copy of a planned backward pass into the current graph."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple

import tensorflow as tf

from tf_mixed import floats
from tf_mixed.compat import tf_graphs
from tf_mixed.graph import axes, op_types
from tf_mixed.graph.call import Call
from tf_mixed.optimizers.per_layer.backward import blocks, casts, linearity, observe
from tf_mixed.optimizers.per_layer.backward.linearity import Kind
from tf_mixed.optimizers.per_layer.backward.plan import Plan, Site
from tf_mixed.optimizers.per_layer.backward.trace import Node, Role, Value
from tf_mixed.optimizers.per_layer.rules.layers import (
    Chooser,
    LayerObservation,
    OtherOperand,
    SiteView,
)

# Ops that multiply a gradient by a derivative, and those by which the tape computes derivatives.
_FACTORS = frozenset({"DivNoNan", "Mul", "MulNoNan", "RealDiv"})
_DERIVATIVES = _FACTORS | {"AddV2", "Exp", "Neg", "Pow", "Reciprocal", "Square", "Sub"}
# Custom gradients clip and test with these ops. They run at the outer scale, but in float32.
_GUARDS = _DERIVATIVES | frozenset(
    """Abs ClipByValue Equal Greater GreaterEqual IsFinite IsInf IsNan L2Loss Less LessEqual Max
    Maximum Min Minimum NotEqual Rsqrt Sign Sqrt Tanh""".split()
)


class Scaled(NamedTuple):
    """`tensor` is the tape's tensor times `scale`, a power of two. None stands for 1."""

    tensor: tf.Tensor
    scale: tf.Tensor | None = None
    # A scalar that the rule hands from one site to the next. None where the rule knows nothing.
    hint: tf.Tensor | None = None


def emit(
    plan: Plan, chooser: Chooser, wide_lists: bool, columns: int
) -> tuple[list[Scaled], LayerObservation]:
    """The outputs of the plan's body, and what was measured on the way."""
    emitter = _Emitter(plan, chooser, wide_lists)
    table = emitter.run([])
    outputs = [emitter.current(value) for value in plan.body.outputs]
    return outputs, observe.by_column(plan, table, columns)


class _Emitter:
    def __init__(self, plan: Plan, chooser: Chooser, wide_lists: bool) -> None:
        self.plan, self.chooser, self.wide_lists = plan, chooser, wide_lists
        self.values: dict[Value, Scaled] = {}
        self.copies: dict[Node, tf.Operation] = {}
        self.widened: dict[Value, tf.Tensor] = {}
        self.log = observe.Log(plan)
        self._inverse = functools.cache(lambda ref: floats.inverse_power_of_two(ref.deref()))

    def run(self, inputs: Sequence[Scaled]) -> tf.Tensor:
        self.values.update(zip(self.plan.body.inputs, inputs, strict=True))
        for value in self.plan.body.inputs:
            self._after_value(value)
        for node in self.plan.body.nodes:
            self._visit(node)
            for value in node.outputs:
                self._after_value(value)
        return self.log.table()

    def current(self, value: Value) -> Scaled:
        return self.values.get(value) or Scaled(value.tensor)

    def _visit(self, node: Node) -> None:
        if node.role is Role.KEPT:
            return
        if node.role is Role.BLOCK:
            outputs = self._block(node)
        elif node in self.plan.narrow:
            outputs = self._narrow_node(node)
        elif node.role is Role.LINEAR:
            outputs = self._wide_node(node)
        elif node.role is Role.OPAQUE and node.op.type in _GUARDS:
            inputs = [self._wide(value) for value in node.inputs]
            outputs = [Scaled(tensor) for tensor in self._copy(node, inputs, widened=True)]
        else:
            outputs = self._unchanged_node(node)
        for value, output in zip(node.outputs, outputs, strict=True):
            if output.tensor is not value.tensor or output.hint is not None:
                self.values[value] = output

    def _after_value(self, value: Value) -> None:
        if value in self.plan.measured_products:
            self.log.product(self.plan.measured_products[value], self.current(value).tensor)
        if value in self.plan.site_after:
            self.values[value] = self._site(self.plan.site_after[value], value)
            del self.widened[value]  # all consumers read the stored tensor
        if value in self.plan.shared:
            scale = self.log.scale_of(self.plan.shared[value])
            narrow = casts.narrowed(self._wide(value), scale)
            self.values[value] = self.current(value)._replace(tensor=narrow, scale=scale)
            del self.widened[value]
        if value in self.plan.measured_sums:
            self.log.sum(self.plan.measured_sums[value], self._wide(value))
        if value in self.plan.measured_at_outer_scale:
            self.log.size(self._wide(value))
        if value in self.plan.measured_outputs:
            self.log.end(self.plan.measured_outputs[value], self._wide(value))

    def _site(self, site: Site, value: Value, product: OtherOperand | None = None) -> Scaled:
        wide, hint = self._wide(value), self.current(value).hint
        feeds = self.plan.feeders.get(site.column) == site.number
        choice = self.chooser.choose(
            SiteView(wide, hint, site.column, product, site.follows_cast, feeds)
        )
        if choice.peak is None:
            narrow, peak = casts.narrowed_and_measured(wide, choice.scale)
        else:
            narrow, peak = casts.narrowed(wide, choice.scale), choice.peak
        self.log.site(choice.scale, choice.reference, peak)
        return Scaled(narrow, choice.scale, self.chooser.hint(choice.scale, peak))

    def _narrow_node(self, node: Node) -> list[Scaled]:
        position = node.positions[0]
        gradient = self.current(node.inputs[position])
        if node.op.type == "Cast":
            return [gradient]
        inputs = [
            self.current(value).tensor if i in node.positions else self._as_given(value)
            for i, value in enumerate(node.inputs)
        ]
        if node in self.plan.site_before:
            call = dataclasses.replace(Call.of(node.op), inputs=inputs)
            (other,) = set(call.positions) - {position}
            product = OtherOperand(inputs[other], axes.terms_when_run(call))
            gradient = self._site(self.plan.site_before[node], node.inputs[position], product)
            inputs[position] = gradient.tensor
        return [gradient._replace(tensor=tensor) for tensor in self._copy(node, inputs)]

    def _wide_node(self, node: Node) -> list[Scaled]:
        hint = self._joined_hint(node, [node.inputs[position] for position in node.positions])
        if node.op.type == "Cast" and (node.inputs[0].is_float16 or node.outputs[0].is_float16):
            dtype = tf.float32 if node.outputs[0].is_float16 else node.outputs[0].tensor.dtype
            return [Scaled(tf.cast(self._wide(node.inputs[0]), dtype), None, hint)]
        widen = self._unrounded if node.op.type in _FACTORS else self._wide
        outputs = self._copy(node, [widen(value) for value in node.inputs], widened=True)
        return [Scaled(tensor, None, hint) for tensor in outputs]

    def _unrounded(self, value: Value, depth: int = 4) -> tf.Tensor:
        """A factor in float32. In float16, x / y**2 overflows and a weight of 1e-6 is 1% off."""
        node, op = value.node, self.current(value).tensor.op
        if value.is_gradient or not value.is_float16:
            return self._wide(value)
        if op.type == "Cast" and op.inputs[0].op.type == "ReadVariableOp":
            return tf.cast(op.inputs[0], tf.float32)
        if op.type == "Softmax":  # its gradient is exact only if the probabilities add up to 1
            return self._wide(value) / tf.reduce_sum(self._wide(value), -1, keepdims=True)
        if depth and node and node.role is Role.PLAIN and op.type in _DERIVATIVES:
            inputs = [self._unrounded(given, depth - 1) for given in node.inputs]
            return tf_graphs.copy_op(node.op, inputs, [], widened=True).outputs[0]
        return self._wide(value)

    def _joined_hint(self, node: Node, values: Sequence[Value]) -> tf.Tensor | None:
        hints = [self.current(value).hint for value in values]
        unknown_gain = node.op.type in op_types.PRODUCTS or node.role is Role.BLOCK
        if not unknown_gain and all(hint is hints[0] for hint in hints):
            return hints[0]
        pairs = [(self._wide(value), hint) for value, hint in zip(values, hints, strict=True)]
        return self.chooser.join(pairs, unknown_gain)

    def _unchanged_node(self, node: Node) -> list[Scaled]:
        """A node that gets the inputs that the tape gave it."""
        if node.op.type in linearity.SHAPE_READERS and node.gradient_inputs:
            return self._shape_reader(node)
        for value in node.gradient_inputs:
            if value.is_float16:
                self.log.exit(self._wide(value))
        inputs = [self._as_given(value) for value in node.inputs]
        return [Scaled(tensor) for tensor in self._copy(node, inputs)]

    def _shape_reader(self, node: Node) -> list[Scaled]:
        tensors = [self.current(value).tensor for value in node.inputs]
        if node.op.type == "ShapeN":  # its inputs may now differ in type
            return [Scaled(tf.shape(t, node.outputs[0].tensor.dtype)) for t in tensors]
        given, original = tensors[0], node.inputs[0].tensor
        if node.op.type == "ZerosLike" and node.inputs[0].is_list:
            return [Scaled(casts.zero_list(given, element_dtype(original)))]
        if given.dtype == tf.float16:  # a cast to float32 may have been put off
            given = tf.cast(given, original.dtype)
        (output,) = self._copy(node, [given], widened=given.dtype != original.dtype)
        is_list = output.dtype == tf.variant
        return [Scaled(output if is_list else tf.cast(output, node.outputs[0].tensor.dtype))]

    def _block(self, node: Node) -> list[Scaled]:
        """Gradients enter and leave a block wide, so each trip of a loop has scales of its own."""
        hint = self._joined_hint(node, node.gradient_inputs)

        def run(plan: Plan, tensors: Sequence[tf.Tensor]) -> tuple[list[tf.Tensor], tf.Tensor]:
            inner = _Emitter(plan, self.chooser, self.wide_lists)
            table = inner.run([Scaled(tensor, None, hint) for tensor in tensors])
            pairs = zip(plan.body.outputs, node.outputs, strict=False)
            return [inner._at_block_boundary(value, template) for value, template in pairs], table

        in_loop = node.op.type in op_types.LOOPS
        templates = node.outputs if in_loop else node.inputs
        inputs = [
            self._at_block_boundary(*pair) for pair in zip(node.inputs, templates, strict=True)
        ]
        outputs, table = blocks.emit(node, self.plan.blocks[node], inputs, run)
        self.log.block(table)
        pairs = zip(outputs, node.outputs, strict=True)
        return [Scaled(tensor, None, hint if v.is_gradient else None) for tensor, v in pairs]

    def _at_block_boundary(self, value: Value, template: Value) -> tf.Tensor:
        """`value` as it enters or leaves a block, where it stands for `template`."""
        return self._wide(value, template.tensor) if template.is_gradient else self._as_given(value)

    def _copy(
        self, node: Node, inputs: Sequence[tf.Tensor], widened: bool = False
    ) -> list[tf.Tensor]:
        same = all(new is old for new, old in zip(inputs, node.op.inputs, strict=True))
        if same and not node.inlined and not any(c in self.copies for c in node.controls):
            return list(node.op.outputs)
        controls = [self.copies.get(c, c.op) if isinstance(c, Node) else c for c in node.controls]
        controls = [op for op in controls if op.graph is tf_graphs.current_graph()]
        self.copies[node] = copy = tf_graphs.copy_op(node.op, inputs, controls, widened)
        return list(copy.outputs)

    def _wide(self, value: Value, *templates: tf.Tensor) -> tf.Tensor:
        if value not in self.widened:
            tensor, scale, _ = self.current(value)
            alike = [value.tensor, tensor, *templates]
            if value.is_gradient:
                tensor = casts.widened(
                    tensor, None if scale is None else self._inverse(scale.ref())
                )
            elif value.is_float16:
                tensor = casts.widened_activation(tensor)
            elif value.kind is Kind.ZERO and self.wide_lists and _holds_float16(alike):
                tensor = casts.zero_list(tensor, tf.float32)
            self.widened[value] = tensor
        return self.widened[value]

    def _as_given(self, value: Value) -> tf.Tensor:
        """`value` with the scale and the type that the tape gave it."""
        tensor, scale, _ = self.current(value)
        if scale is None and tensor.dtype == value.tensor.dtype:
            return tensor
        return tf.cast(self._wide(value), value.tensor.dtype)


def _holds_float16(alike: Sequence[tf.Tensor]) -> bool:
    """They have one type. For a list of zeros, TensorFlow may know it of only one of them."""
    return tf.float16 in map(element_dtype, alike)


def element_dtype(tensor: tf.Tensor) -> tf.DType | None:
    """The dtype of a tensor, or of the elements of a tensor list. None if that is not known."""
    return tf_graphs.held_dtype(tensor) if tensor.dtype == tf.variant else tensor.dtype
