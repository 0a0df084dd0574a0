"""Has XLA do each block's work between the block before it and the one after, in both passes.

It would otherwise convert all weights at the start. And it would put off what the next block does
not need, such as a weight's gradient or a norm, and keep that work's inputs until the step ends.
So a *checkpoint* stands between two blocks. Once the step is traced, the weights wait for the one
before their block, and the one after it waits for each product and reduction that can run by then.
"""

from __future__ import annotations

import collections
from collections.abc import Sequence

import tensorflow as tf

from tf_mixed.autocasting import gradients
from tf_mixed.compat import tf_functions, tf_graphs, tf_tapes, tf_xla
from tf_mixed.graph import op_types, walk

Ops = Sequence[tf.Operation]
Latest = dict[tf.Operation, int]  # the number of the last checkpoint that each op needs, or 0

_SMALL = 1 / 8  # of the entries of a checkpoint
_CHECKPOINTS = "_tf_mixed_checkpoints"  # the attribute of a graph
_REDUCING = {*op_types.PRODUCTS, *"All Any ArgMax BiasAddGrad L2Loss Max Mean Min Sum".split()}


def checkpoint(tensor: tf.Tensor) -> tf.Tensor:
    """The same value, which no tape follows. XLA stores it, and fuses nothing across it."""
    if not tf_xla.in_xla() or tensor.shape.rank in (0, 1):  # those may decide a shape
        return tensor
    with tf_tapes.not_recorded():
        graph = (stored := tf_xla.optimization_barrier(tensor)).graph
    if not hasattr(graph, _CHECKPOINTS):
        setattr(graph, _CHECKPOINTS, checkpoints := list[tf.Operation]())
        tf_graphs.when_traced(graph, lambda: _order(graph, checkpoints))
    getattr(graph, _CHECKPOINTS).append(stored.op)
    return stored


def _order(graph: tf.Graph, checkpoints: Ops) -> None:
    tf_graphs.stop_mapping_inputs(graph)
    for change in (_hold_weights_back, _finish_in_time):
        everything = set(graph.get_operations())
        ends = [*(x.op for x in graph.outputs), *filter(tf_graphs.is_stateful, everything)]
        used = walk.ancestors(ends, everything)
        ops = walk.in_topological_order(op for op in graph.get_operations() if op in used)
        if not (checkpoints := [op for op in checkpoints if op in used]):
            return
        latest = {op: number for number, op in enumerate(checkpoints, 1)}
        for op in ops:
            latest.setdefault(op, max((latest[x] for x in walk.predecessors(op)), default=0))
        change(ops, latest, checkpoints)


def _hold_weights_back(ops: Ops, latest: Latest, checkpoints: Ops) -> None:
    needed_after: dict[tf.Operation, int] = {}  # the checkpoint that its first user follows
    for op in reversed(ops):
        if latest[op]:
            needed_after[op] = latest[op] - (op in checkpoints)
        if (own := needed_after.get(op, -1)) < 0:
            continue
        for other in walk.predecessors(op):
            needed_after[other] = min(own, needed_after.get(other, own))
        if (
            op.type == "ReadVariableOp"
            and own
            and not latest[op]
            and (op.outputs[0].shape.rank or 0) > 1
        ):
            readers = (weight := op.outputs[0]).consumers()
            held = tf_xla.shared_barrier([weight, checkpoints[own - 1].outputs[0]])[0]
            _replace(weight, held, readers)


def _finish_in_time(ops: Ops, latest: Latest, checkpoints: Ops) -> None:
    few = _SMALL * min(walk.estimated_size(op.outputs[0]) for op in checkpoints)
    on_path = walk.ancestors(checkpoints, latest)
    waited_for: dict[int, list[tf.Tensor]] = collections.defaultdict(list)
    covered: set[tf.Operation] = set()  # they run before one of those
    for op in reversed(ops):
        is_due = op.type in _REDUCING and 0 < latest[op] < len(checkpoints) and op not in covered
        is_due = is_due and max(map(walk.estimated_size, op.inputs)) > few
        # A large result that a later block needs is better left until then.
        if is_due and (op not in on_path or walk.estimated_size(op.outputs[0]) <= few):
            waited_for[latest[op]].append(op.outputs[0])
            covered.add(op)
        if op in covered:
            covered.update(x for x in walk.predecessors(op) if latest[x] == latest[op])
    for number, tensors in waited_for.items():
        given = (following := checkpoints[number]).inputs[0]
        readers = [tensor.consumers() for tensor in tensors]
        passed, *results = tf_xla.shared_barrier([given, *tensors])
        tf_functions.reroute(given, passed, [following])
        # XLA may drop a tensor from a barrier if nothing reads it there. A reader costs a kernel,
        # and only float32 operands that stay behind outweigh the blocks' inputs as those go.
        for tensor, result, ops in zip(tensors, results, readers, strict=True):
            is_wide = tensor.op.type in op_types.PRODUCTS and tensor.dtype == tf.float32
            if is_wide and tensor.op not in on_path:
                _replace(tensor, result, ops)


def _replace(tensor: tf.Tensor, same: tf.Tensor, readers: Ops) -> None:
    same = gradients.attach(gradients.UNCHANGED, None, same, [tensor])
    tf_functions.reroute(tensor, same, readers)
