"""Reads the backward pass that a tape built, as a list of nodes."""

from __future__ import annotations

import enum
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import tensorflow as tf

from tf_mixed.compat import tf_graphs, tf_xla
from tf_mixed.graph import op_types, walk
from tf_mixed.optimizers.per_layer.backward import linearity, seeds
from tf_mixed.optimizers.per_layer.backward.linearity import Kind


class Role(enum.Enum):
    PLAIN = enum.auto()  # reads no gradient's values
    LINEAR = enum.auto()  # works at any scale, and in float32
    BLOCK = enum.auto()  # a loop, conditional or compiled call, whose bodies are read too
    OPAQUE = enum.auto()  # gets its inputs as the tape gave them: at the outer scale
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

    @property
    def is_list(self) -> bool:
        return bool(self.tensor.dtype == tf.variant)


@dataclass(eq=False)
class Node:
    op: tf.Operation
    role: Role
    inputs: list[Value]
    positions: tuple[int, ...]  # of a linear node: the inputs that it is linear in, zeros left out
    controls: list[Node | tf.Operation]
    inlined: bool  # from the body of a function, so that no original exists in the graph
    outputs: list[Value] = field(default_factory=list)
    bodies: list[Body] = field(default_factory=list)  # of a loop: its body, then its condition

    @property
    def gradient_inputs(self) -> list[Value]:
        return [value for value in self.inputs if value.is_gradient]


@dataclass
class Body:
    """The whole pass, or one function of a block."""

    inputs: list[Value]
    nodes: list[Node]  # inputs before their consumers
    outputs: list[Value]

    def all_nodes(self) -> Iterator[Node]:
        for node in self.nodes:
            yield node
            for body in node.bodies:
                yield from body.all_nodes()


@dataclass
class Trace:
    body: Body
    side_effects: list[tf.Operation]  # ops that hold all that precedes them at the outer scale
    wide_lists: bool  # whether tensor lists of gradients can be float32


def trace(graph: tf.Graph, gradients: Sequence[tf.Tensor], as_is: Sequence[tf.Tensor]) -> Trace:
    """The part of `graph` between its seeds and `gradients`. `as_is` will be used unchanged."""
    seed_ops = set(seeds.seeds_in(graph))
    everything = graph.get_operations()
    start = next((i for i, op in enumerate(everything) if op in seed_ops), len(everything))
    late = set(everything[start:])
    # What a loss is computed from is a forward pass, even if an earlier gradient went into it.
    late -= walk.ancestors(seeds.losses_in(graph), late)
    needed = walk.ancestors([t.op for t in gradients if t.graph is graph], late)
    ops = [op for op in everything[start:] if op in needed]

    def read(kept: set[tf.Operation], opens_lists: bool) -> Body:
        reader = _Reader(seed_ops, kept, opens_lists)
        values = reader.read(ops, {})
        return _pruned([], reader.nodes, [values.get(t.ref()) or Value(t) for t in gradients])

    body = read(set(), opens_lists=True)
    effects = [n.op for n in body.nodes if n.role is Role.KEPT and n.gradient_inputs]
    # The original of a side effect runs, and with it all that it needs. Scaled copies of those
    # ops would do the work twice.
    kept = walk.ancestors([*effects, *(t.op for t in as_is if tf.is_symbolic_tensor(t))], late)
    if kept:
        body = read(kept, opens_lists=True)
    wide_lists = all(map(_lists_can_widen, body.all_nodes()))
    return Trace(body if wide_lists else read(kept, opens_lists=False), effects, wide_lists)


def _pruned(inputs: list[Value], nodes: list[Node], outputs: list[Value]) -> Body:
    needed: set[object] = {value.node for value in outputs}
    for node in reversed(nodes):
        if node in needed:
            needed.update([value.node for value in node.inputs], node.controls)
    return Body(inputs, [node for node in nodes if node in needed], outputs)


def _lists_can_widen(node: Node) -> bool:
    """A tensor list cannot be cast. It is float32 only if every op on it can be made so."""
    if node.role is Role.PLAIN:
        return True
    if node.role is Role.BLOCK:
        ends = [node.outputs, *(body.outputs for body in node.bodies[: _result_bodies(node)])]
        if node.op.type in op_types.LOOPS:
            ends.append(node.inputs)
        lists = [v for alike in zip(*ends, strict=True) if alike[0].is_gradient for v in alike]
    elif node.role is Role.LINEAR:
        lists = [node.inputs[position] for position in node.positions]
    else:
        return not any(v.is_list and v.is_gradient for v in [*node.inputs, *node.outputs])
    return all(value.kind is not Kind.PLAIN for value in lists if value.is_list)


def _result_bodies(node: Node) -> int:
    return 1 if node.op.type in op_types.LOOPS else len(node.bodies)


def _joined(kinds: Sequence[Kind]) -> Kind:
    """The kind of a value that may be any of these."""
    return next(kind for kind in (Kind.GRADIENT, Kind.PLAIN, Kind.ZERO) if kind in kinds)


@dataclass
class _Reader:
    seeds: set[tf.Operation]
    kept: set[tf.Operation]
    opens_lists: bool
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
            elif self._opens(op, inputs) and _can_be_inlined(op):
                outputs = self._read_function(walk.bodies(op)[0], inputs, len(op.outputs))
            else:
                controls = [nodes.get(control, control) for control in op.control_inputs]
                nodes[op] = node = self._node(op, inputs, [c for c in controls if c], inlined)
                outputs = node.outputs
            values.update(zip((tensor.ref() for tensor in op.outputs), outputs, strict=True))
        return values

    def _opens(self, op: tf.Operation, inputs: Sequence[Value]) -> bool:
        return (
            op.type in op_types.BLOCKS
            and op not in self.kept
            and any(value.is_gradient for value in inputs)
            and linearity.can_be_copied(op)
        )

    def _read_function(
        self, function: tf.Graph, inputs: Sequence[Value], count: int
    ) -> list[Value]:
        """Its first `count` outputs. Differentiating a function appends others to its graph."""
        arguments = {t.ref(): value for t, value in zip(function.inputs, inputs, strict=True)}
        ops = walk.in_topological_order(function.get_operations())
        ordered = [op for op in ops if op.type != "Placeholder"]
        values = self.read(ordered, arguments, inlined=True)
        return [values[tensor.ref()] for tensor in function.outputs[:count]]

    def _node(
        self,
        op: tf.Operation,
        inputs: list[Value],
        controls: list[Node | tf.Operation],
        inlined: bool,
    ) -> Node:
        kinds, positions = linearity.read(op, [value.kind for value in inputs])
        bodies: list[Body] = []
        has_list = any(t.dtype == tf.variant for t in [*op.inputs, *op.outputs])
        if op in self.kept or not linearity.can_be_copied(op):
            role = Role.KEPT
        elif self._opens(op, inputs):
            role = Role.BLOCK
            kinds, bodies = self._block(op, [value.kind for value in inputs])
        elif positions is None or (positions and has_list and not self.opens_lists):
            role = Role.OPAQUE
        else:
            role = Role.LINEAR if positions else Role.PLAIN
        node = Node(op, role, inputs, positions or (), controls, inlined, bodies=bodies)
        node.outputs = [Value(t, kind, node) for t, kind in zip(op.outputs, kinds, strict=True)]
        self.nodes.append(node)
        return node

    def _block(self, op: tf.Operation, kinds: list[Kind]) -> tuple[list[Kind], list[Body]]:
        """The kinds of a block's outputs, and its bodies."""
        if op.type not in op_types.LOOPS:
            functions = tf_graphs.called_graphs(op)
            if "then_branch" in functions:
                functions = {"branches": functions["else_branch"] + functions["then_branch"]}
            (branches,) = functions.values()
            arguments = kinds if op.type in op_types.CALLS else kinds[1:]
            bodies = [self._body(branch, arguments, len(op.outputs)) for branch in branches]
            alternatives = zip(*(body.outputs for body in bodies), strict=True)
            return [_joined([value.kind for value in values]) for values in alternatives], bodies
        functions = tf_graphs.called_graphs(op)
        while True:
            body = self._body(functions["body"][0], kinds, len(kinds))
            after = [_joined([k, value.kind]) for k, value in zip(kinds, body.outputs, strict=True)]
            if after == kinds:
                return kinds, [body, self._body(functions["cond"][0], kinds, 1)]
            kinds = after

    def _body(self, function: tf.Graph, kinds: Sequence[Kind], count: int) -> Body:
        inputs = [Value(tensor, kind) for tensor, kind in zip(function.inputs, kinds, strict=True)]
        reader = _Reader(self.seeds, self.kept, self.opens_lists)
        return _pruned(inputs, reader.nodes, reader._read_function(function, inputs, count))


def _can_be_inlined(op: tf.Operation) -> bool:
    return op.type in op_types.CALLS and (tf_xla.in_xla() or not must_compile(op))


def must_compile(op: tf.Operation) -> bool:
    """Whether `op` calls a `tf.function(jit_compile=True)`."""
    attributes = op.node_def.attr
    return "_XlaMustCompile" in attributes and bool(attributes["_XlaMustCompile"].b)
