"""Reads the backward pass that a tape built, as a flat list of nodes."""

from __future__ import annotations

import enum
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import tensorflow as tf

from tf_mixed import internals
from tf_mixed.backward import linearity, seeds
from tf_mixed.backward.linearity import Kind


class Role(enum.Enum):
    PLAIN = enum.auto()  # reads no gradient's values
    LINEAR = enum.auto()  # passes the scale on
    OPAQUE = enum.auto()  # gets its inputs at the outer scale
    KEPT = enum.auto()  # must not be copied, so the original serves


@dataclass(eq=False)
class Value:
    tensor: tf.Tensor
    kind: Kind = Kind.PLAIN
    node: Node | None = None

    @property
    def is_gradient(self) -> bool:
        return self.kind is Kind.GRADIENT

    @property
    def is_float16(self) -> bool:
        return bool(self.tensor.dtype == tf.float16)


@dataclass(eq=False)
class Node:
    op: tf.Operation
    role: Role
    inputs: list[Value]
    slots: tuple[int, ...]  # of a linear node: the inputs that must share a scale
    controls: list[Node | tf.Operation]
    inlined: bool  # from the body of a function, so that no original exists in the graph
    outputs: list[Value] = field(default_factory=list)

    @property
    def gradient_inputs(self) -> list[Value]:
        return [value for value in self.inputs if value.is_gradient]


@dataclass
class Trace:
    nodes: list[Node]  # inputs before their consumers
    results: list[Value]
    side_effects: list[tf.Operation]  # ops that hold all that precedes them at the outer scale


def trace(graph: tf.Graph, gradients: Sequence[tf.Tensor]) -> Trace:
    """The part of `graph` between its seeds and `gradients`."""
    seed_ops = set(seeds.seeds_in(graph))
    everything = graph.get_operations()
    start = next((i for i, op in enumerate(everything) if op in seed_ops), len(everything))
    late = set(everything[start:])
    # What a loss is computed from is a forward pass, even if an earlier gradient went into it.
    late -= _ancestors(seeds.losses_in(graph), late)
    needed = _ancestors([t.op for t in gradients if t.graph is graph], late)
    ops = [op for op in everything[start:] if op in needed]

    reader = _Reader(seed_ops)
    values = reader.read(ops, {})
    effects = [n.op for n in reader.nodes if n.role is Role.KEPT and n.gradient_inputs]
    if effects:
        # The original of a side effect runs, and with it all that it needs. Scaled copies of
        # those ops would do the work twice.
        reader = _Reader(seed_ops, kept=_ancestors(effects, needed))
        values = reader.read(ops, {})
    return Trace(reader.nodes, [values.get(t.ref()) or Value(t) for t in gradients], effects)


def _ancestors(ops: Iterable[tf.Operation], within: set[tf.Operation]) -> set[tf.Operation]:
    found: set[tf.Operation] = set()
    pending = list(ops)
    while pending:
        op = pending.pop()
        if op in within and op not in found:
            found.add(op)
            pending += [*(tensor.op for tensor in op.inputs), *op.control_inputs]
    return found


@dataclass
class _Reader:
    seeds: set[tf.Operation]
    kept: set[tf.Operation] = field(default_factory=set)
    nodes: list[Node] = field(default_factory=list)

    def read(
        self, ops: Sequence[tf.Operation], values: dict[object, Value], inlined: bool = False
    ) -> dict[object, Value]:
        nodes: dict[tf.Operation, Node | None] = {}
        for op in ops:
            inputs = [values.setdefault(tensor.ref(), Value(tensor)) for tensor in op.inputs]
            nodes[op] = None
            if op in self.seeds:
                outputs = [Value(op.outputs[0], Kind.GRADIENT)]
            elif op.type == "IdentityN" and op not in self.kept:
                outputs = inputs
            elif self._is_worth_inlining(op, inputs):
                outputs = self._inline(op, inputs)
            else:
                controls = [nodes.get(control, control) for control in op.control_inputs]
                nodes[op] = node = self._node(op, inputs, [c for c in controls if c], inlined)
                outputs = node.outputs
            values.update(zip((tensor.ref() for tensor in op.outputs), outputs, strict=True))
        return values

    def _is_worth_inlining(self, op: tf.Operation, inputs: Sequence[Value]) -> bool:
        """Opening a nested `tf.function` gives the layers in it scales of their own."""
        return (
            op.type in linearity.CALLS
            and op not in self.kept
            and any(value.is_gradient for value in inputs)
            and (internals.in_xla() or not internals.must_compile(op))
            and linearity.can_be_copied(op)
            and linearity.computes_in_float16([op])
        )

    def _inline(self, call: tf.Operation, inputs: Sequence[Value]) -> list[Value]:
        (body,) = linearity.bodies(call)
        arguments = {t.ref(): value for t, value in zip(body.inputs, inputs, strict=True)}
        ops = [op for op in body.get_operations() if op.type != "Placeholder"]
        values = self.read(ops, arguments, inlined=True)
        return [values[tensor.ref()] for tensor in body.outputs]

    def _node(
        self,
        op: tf.Operation,
        inputs: list[Value],
        controls: list[Node | tf.Operation],
        inlined: bool,
    ) -> Node:
        kinds, slots = linearity.read(op, [value.kind for value in inputs])
        if op in self.kept or not linearity.can_be_copied(op):
            role = Role.KEPT
        elif slots is None or _hides_a_cast(op, inputs) or any(_is_fixed(inputs[i]) for i in slots):
            role = Role.OPAQUE
        else:
            role = Role.LINEAR if slots else Role.PLAIN
        node = Node(op, role, inputs, slots or (), controls, inlined)
        node.outputs = [Value(t, kind, node) for t, kind in zip(op.outputs, kinds, strict=True)]
        self.nodes.append(node)
        return node


def _hides_a_cast(op: tf.Operation, inputs: Sequence[Value]) -> bool:
    """Whether a block takes float32 gradients and narrows them where no site can stand."""
    return (
        linearity.is_block(op)
        and any(v.is_gradient and v.tensor.dtype in (tf.float32, tf.float64) for v in inputs)
        and linearity.computes_in_float16([op])
    )


def _is_fixed(value: Value) -> bool:
    """Whether `value` is a tensor list that cannot be built again at another scale."""
    return value.tensor.dtype == tf.variant and not (value.node and value.node.role is Role.LINEAR)
