"""Builds a loop, a conditional or a compiled call again, around copies of its bodies."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import tensorflow as tf

from tf_mixed.graph import op_types
from tf_mixed.optimizers.per_layer.backward import observe
from tf_mixed.optimizers.per_layer.backward.plan import Plan
from tf_mixed.optimizers.per_layer.backward.trace import Node, Value

# A body's outputs, and the table of what it measured.
Outputs = tuple[list[tf.Tensor], tf.Tensor]
Run = Callable[[Plan, Sequence[tf.Tensor]], Outputs]


def emit(node: Node, plans: Sequence[Plan], inputs: Sequence[tf.Tensor], run: Run) -> Outputs:
    """The block's outputs, and the tables of its bodies one below the other."""
    if node.op.type in op_types.LOOPS:
        outputs, table = _loop(node, plans, inputs, run)
    elif node.op.type in op_types.CALLS:
        call = tf.function(lambda: run(plans[0], inputs), jit_compile=True, autograph=False)
        outputs, table = call.get_concrete_function()()
    else:
        outputs, table = _conditional(plans, inputs[0], inputs[1:], run)
    for new, old in zip(outputs, node.outputs, strict=True):
        new.set_shape(old.tensor.shape)
    return outputs, table


def _conditional(
    plans: Sequence[Plan], choice: tf.Tensor, inputs: Sequence[tf.Tensor], run: Run
) -> Outputs:
    def branch(taken: Plan) -> Outputs:
        outputs, table = run(taken, inputs)
        return outputs, tf.concat([table if p is taken else observe.blank(p) for p in plans], 0)

    branches = [functools.partial(branch, plan) for plan in plans]
    if choice.dtype == tf.int32:
        outputs, table = tf.switch_case(choice, branches)
    else:
        outputs, table = tf.cond(choice, branches[1], branches[0])
    return list(outputs), table


def _loop(node: Node, plans: Sequence[Plan], inputs: Sequence[tf.Tensor], run: Run) -> Outputs:
    body, condition = plans
    # Capture the loop-invariant inputs, so that XLA still sees which of them are constants.
    pairs = zip(body.body.inputs, body.body.outputs, strict=True)
    moving = [i for i, (before, after) in enumerate(pairs) if _behind_identities(after) != before]

    def all_of(values: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        given = dict(zip(moving, values, strict=True))
        return [given.get(i, tensor) for i, tensor in enumerate(inputs)]

    def trip(values: Sequence[tf.Tensor], so_far: tf.Tensor) -> Outputs:
        outputs, table = run(body, all_of(values))
        return [outputs[i] for i in moving], tf.maximum(so_far, table)

    blank = observe.blank(body)
    values, table = tf.while_loop(
        lambda values, _: run(condition, all_of(values))[0][0],
        trip,
        ([inputs[i] for i in moving], blank),
        shape_invariants=([body.body.inputs[i].tensor.shape for i in moving], blank.shape),
        parallel_iterations=node.op.get_attr("parallel_iterations"),
    )
    return all_of(values), tf.concat([table, observe.blank(condition)], 0)


def _behind_identities(value: Value) -> Value:
    while value.node and value.node.op.type == "Identity":
        value = value.node.inputs[0]
    return value
