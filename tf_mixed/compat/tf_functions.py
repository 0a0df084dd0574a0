"""Makes a function of a part of a traced graph, and calls it."""

from __future__ import annotations

import contextlib
import functools
import uuid
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.python.autograph.core import ag_ctx
from tensorflow.python.autograph.impl import api as autograph
from tensorflow.python.distribute import distribute_lib
from tensorflow.python.eager import context
from tensorflow.python.eager.polymorphic_function import atomic_function

from tf_mixed import scopes


class GraphPart:
    """Some ops of a graph, in the form from which TensorFlow makes a function.

    Unlike a graph that `prune` returns, it copies no op.
    """

    def __init__(
        self, ops: Sequence[tf.Operation], inputs: Sequence[tf.Tensor], outputs: Sequence[tf.Tensor]
    ) -> None:
        self._graph, self._ops = outputs[0].graph, list(ops)
        self.inputs, self.outputs = list(inputs), list(outputs)
        self.control_outputs: list[tf.Operation] = []
        self.structured_input_signature, self.structured_outputs = None, self.outputs

    def __getattr__(self, name: str) -> Any:
        return getattr(self._graph, name)

    def get_operations(self) -> list[tf.Operation]:
        return self._ops

    def new_function(self) -> Any:
        """Its kernels are its own, so its seeded random ops begin their sequences anew."""
        return atomic_function.from_func_graph(f"tf_mixed_part_{uuid.uuid4().hex}", self, {})


def call_unoptimized(function: Any, inputs: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    """Without Grappler, which would take longer than a few runs, and may regroup arithmetic."""
    options = context.FunctionCallOptions(config_proto=_without_grappler())
    with scopes.patched(context.context(), "function_call_options", options):  # of this thread
        return list(function.call_flat(*inputs))


@functools.cache
def _without_grappler() -> Any:
    config = context.context().config
    config.graph_options.rewrite_options.disable_meta_optimizer = True
    return config


def reroute(
    tensor: tf.Tensor, replacement: tf.Tensor, ops: Sequence[tf.Operation] | None = None
) -> None:
    """Has these ops, or all that read `tensor`, read `replacement`."""
    for op in tensor.consumers() if ops is None else ops:
        for index in [i for i, given in enumerate(op.inputs) if given is tensor]:
            op._update_input(index, replacement)


def make_sequential(loop: tf.Operation) -> None:
    loop._set_attr("parallel_iterations", tf.compat.v1.AttrValue(i=1))


@contextlib.contextmanager
def outside_strategy() -> Iterator[None]:
    """Has code run as one replica alone, even in a strategy's scope. That still makes variables."""
    before = distribute_lib._get_per_thread_mode()

    def in_scope(create: Callable[..., tf.Variable], **settings: Any) -> tf.Variable:
        with tf.init_scope(), _in_mode(before):
            return create(**settings)

    if not tf.distribute.has_strategy():
        yield
        return

    with _in_mode(distribute_lib._DefaultReplicaThreadMode()), tf.variable_creator_scope(in_scope):
        yield


@contextlib.contextmanager
def _in_mode(mode: Any) -> Iterator[None]:
    distribute_lib._push_per_thread_mode(mode)
    try:
        yield
    finally:
        distribute_lib._pop_per_thread_mode()


def call_traced(function: Callable[..., Any], *arguments: Any) -> Any:
    """Calls it in the current graph. If it has an `if` on a tensor, AutoGraph converts it."""
    function = getattr(function, "python_function", function)  # of a `tf.function`
    try:
        return function(*arguments)
    except tf.errors.OperatorNotAllowedInGraphError:
        return autograph.tf_convert(function, ag_ctx.ControlStatusCtx(ag_ctx.Status.ENABLED))(
            *arguments
        )
