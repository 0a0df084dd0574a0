"""Compiles a traced function in stages, so that its first results can leave before its last exist.

A compiled program hands out nothing until it has ended. So each bucket of results gets a program
of its own, with the ops that it needs and that no earlier bucket needed.
"""

from __future__ import annotations

import collections
import functools
import math
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tf_mixed.compat import tf_graphs
from tf_mixed.graph import op_types, walk

_SIZED_BY_DATA = frozenset(
    """DynamicPartition ListDiff NonMaxSuppressionV3 NonMaxSuppressionV4 Unique UniqueV2
    Where""".split()
)
_MOST_AXES = 8

Stages = dict[tf.Operation, int]


def run(traced: Any, buckets: Sequence[Sequence[tf.Tensor]], calls: list[tf.Operation]) -> Any:
    """Returns what `traced()` would. Each bucket is a list of tensors of its graph.

    It adds the op that runs each stage to `calls`.
    """
    graph = traced.graph
    captured = {inner.ref(): outer for outer, inner in graph.captures}
    # Bypass each output's Identity op, which would wait for all side effects.
    results = {output.ref(): output.op.inputs[0] for output in graph.outputs}
    last = [*(tensor.op for tensor in results.values()), *tf_graphs.side_effects(graph)]
    needed = walk.ancestors(last, set(graph.get_operations()))
    ops = walk.in_topological_order(op for op in graph.get_operations() if op in needed)
    ops = [op for op in ops if not (op.outputs and op.outputs[0].ref() in captured)]
    stages = assign(ops, buckets)
    recomputed = _recomputable(ops)

    count = max(stages.values()) + 1
    wanted = [[t for t in results.values() if stages.get(t.op) == s] for s in range(count)]
    members: list[set[tf.Operation]] = [set() for _ in range(count)]
    for stage in range(count):
        pending = [op for op in ops if stages[op] == stage]
        while pending:
            if (op := pending.pop()) in members[stage]:
                continue
            members[stage].add(op)
            for tensor in op.inputs:
                if tensor.op in recomputed:
                    pending.append(tensor.op)
                elif stages.get(tensor.op, stage) < stage:
                    wanted[stages[tensor.op]].append(tensor)

    known = dict(captured)
    previous: list[tf.Tensor] = []
    for stage in range(count):
        outputs = list({tensor.ref(): tensor for tensor in wanted[stage]}.values())
        body = functools.partial(_emit, [op for op in ops if op in members[stage]], known, outputs)
        compiled = tf.function(body, jit_compile=True, autograph=False).get_concrete_function()
        with tf.control_dependencies(previous[:1]):
            previous = compiled()
        calls += [tensor.op for tensor in previous[:1]]
        known.update(zip((tensor.ref() for tensor in outputs), previous, strict=True))

    def result(item: Any) -> Any:
        return None if item is None else known[results[item.ref()].ref()]

    return tf.nest.map_structure(result, graph.structured_outputs, expand_composites=True)


def send_before_later_stages(calls: Sequence[tf.Operation], ops: Sequence[tf.Operation]) -> None:
    """Has each stage start only when the last one's bucket is on its way. `ops` follow the stages.

    A GPU runs kernels in the order of their launch, and a stage launches all of its own at once. So
    a bucket, or a kernel that packs it, could otherwise wait behind the whole backward pass. What
    needs the result of a collective goes one stage later, so that this collective overlaps too.
    """
    due = {call: stage for stage, call in enumerate(calls, 1)}  # the stage that each should precede
    inputs: dict[int, list[tf.Operation]] = collections.defaultdict(list)
    for op in ops:
        if known := [due[other] for other in walk.predecessors(op) if other in due]:
            due[op] = (stage := max(known)) + (is_collective := op.type.startswith("Horovod"))
            inputs[stage] += [t.op for t in op.inputs if is_collective and t.op in due]
    for stage, call in enumerate(calls):
        # An op cannot wait for another to start. With a step in between, the collective is first.
        if inputs[stage]:
            run_one_step_after(call, inputs[stage])


def assign(ops: Sequence[tf.Operation], buckets: Sequence[Sequence[tf.Tensor]]) -> Stages:
    """The stage of each op, counted from 0 with none left empty. `ops` are sorted."""
    before: dict[tf.Operation, list[tf.Operation]] = {op: [] for op in ops}
    depth: dict[tf.Operation, int] = {}
    for op in ops:
        before[op] = [other for other in walk.predecessors(op) if other in before]
        depth[op] = 1 + max((depth[other] for other in before[op]), default=0)

    stages: Stages = {}

    def schedule_by(first: Sequence[tf.Operation], stage: int) -> None:
        pending = list(first)
        while pending:
            if stages.get(op := pending.pop(), math.inf) > stage:
                stages[op] = stage
                pending += before[op]

    producers = [[t.op for t in bucket if t.op in depth] for bucket in buckets]
    producers.sort(key=lambda bucket: max(map(depth.__getitem__, bucket), default=0))
    for stage, bucket in enumerate(producers):
        schedule_by(bucket, stage)
    # Schedule the other ops early, so that no large tensor is kept only for its shape.
    for op in ops:
        if op not in stages or op.type in op_types.SHAPE_OPS:
            stages[op] = max((stages[other] for other in before[op]), default=0)

    confined = _confined_tensors(ops)
    ties = [(op, t.op) for op in ops for t in op.inputs if t.ref() in confined]
    while broken := [
        (user, producer) for user, producer in ties if stages[user] > stages[producer]
    ]:
        for user, producer in broken:
            schedule_by([user], stages[producer])
    numbers = {stage: number for number, stage in enumerate(sorted(set(stages.values())))}
    return {op: numbers[stage] for op, stage in stages.items()}


def _confined_tensors(ops: Sequence[tf.Operation]) -> set[Any]:
    """The tensors that cannot pass from one program to another.

    XLA returns no lists or handles. And it would compile the later program anew for each shape that
    the data brings about, and for each value of a few integers that may stand for a shape.
    """
    confined: set[Any] = set()
    static: set[Any] = set()  # follows from the shapes of the inputs
    varying: set[Any] = set()  # its shape may follow from the data
    for op in ops:
        inputs = [tensor.ref() for tensor in op.inputs]
        if op.type in op_types.SHAPE_OPS:
            is_static = varying.isdisjoint(inputs)
        else:
            is_static = static.issuperset(inputs) and not tf_graphs.is_stateful(op)
        may_vary = (
            any(o.type in _SIZED_BY_DATA for o in walk.nested_ops([op]))
            or not varying.isdisjoint(inputs)
            or any(_may_be_a_shape(t) and t.ref() not in static for t in op.inputs)
        )
        for tensor in op.outputs:
            if is_static:
                static.add(tensor.ref())
            elif may_vary and not tensor.shape.is_fully_defined():
                varying.add(tensor.ref())
            is_opaque = tensor.dtype in (tf.variant, tf.resource, tf.string)
            if is_opaque or (_may_be_a_shape(tensor) and not is_static):
                confined.add(tensor.ref())
    return confined | varying


def _may_be_a_shape(tensor: tf.Tensor) -> bool:
    return tensor.dtype in (tf.int32, tf.int64) and walk.estimated_size(tensor) <= _MOST_AXES


def _recomputable(ops: Sequence[tf.Operation]) -> set[tf.Operation]:
    """The ops that a later stage computes again, since their inputs are no larger than they are.

    Otherwise the backward pass would need each step of a normalization or an activation stored.
    """
    starts: dict[tf.Operation, set[Any]] = {}  # the large tensors that each is computed from
    confined = _confined_tensors(ops)
    for op in ops:
        if op.type not in op_types.FUSIBLE or any(t.ref() in confined for t in op.inputs):
            continue
        (result,) = op.outputs
        sources = {ref for t in op.inputs for ref in starts.get(t.op, [t.ref()])}
        large = {
            ref
            for ref in sources
            if 4 * walk.estimated_size(ref.deref()) > walk.estimated_size(result)
        }
        cost = sum(walk.estimated_size(ref.deref()) * ref.deref().dtype.size for ref in large)
        if len(large) <= 1 and cost <= walk.estimated_size(result) * result.dtype.size:
            starts[op] = large
    return set(starts)


def _emit(
    ops: Sequence[tf.Operation], known: dict[Any, tf.Tensor], outputs: Sequence[tf.Tensor]
) -> list[tf.Tensor]:
    copies: dict[tf.Operation, tf.Operation] = {}

    def value(tensor: tf.Tensor) -> tf.Tensor:
        if tensor.op in copies:
            return copies[tensor.op].outputs[tensor.value_index]
        return known[tensor.ref()]

    for op in ops:
        controls = [copies[other] for other in op.control_inputs if other in copies]
        copies[op] = tf_graphs.copy_op(op, list(map(value, op.inputs)), controls)
    return list(map(value, outputs))


def run_one_step_after(op: tf.Operation, earlier: Sequence[tf.Operation]) -> None:
    """Has `op` wait for an empty op that waits for others. Their graph must still be open."""
    op._add_control_input(tf_graphs.empty_op_after(earlier))  # noqa: SLF001
