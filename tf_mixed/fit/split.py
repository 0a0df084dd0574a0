"""Splits a compiled step where it must leave XLA, which cannot compile Horovod's collectives.

XLA compiles the step up to the optimizer's `apply`. The rest of `apply` is deferred to the end of
the step. That is right only if nothing after `apply` reads what it changes, which is checked.
"""

from __future__ import annotations

import contextvars
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from tf_mixed import scopes
from tf_mixed.compat import keras_models, tf_graphs, tf_xla
from tf_mixed.fit import stages
from tf_mixed.graph import walk


class _DeferredCall(NamedTuple):
    function: Callable[..., None]
    arguments: Any  # tensors of the compiled part
    buckets: Sequence[Sequence[tf.Tensor]]  # groups of those, which can be sent before the others
    position: int  # how many ops the graph had when the call was deferred


@dataclass
class _CompiledPart:
    graph: tf.Graph
    deferred: list[_DeferredCall] = field(default_factory=list)


_BEING_TRACED = contextvars.ContextVar[_CompiledPart | None]("being_traced", default=None)


def forbids_collectives() -> bool:
    """Whether a collective here is an error. A split step allows one, and runs without XLA."""
    return tf_xla.in_xla() and _BEING_TRACED.get() is None


def can_defer() -> bool:
    """Whether a split step is being traced, outside any loop or conditional of its own."""
    part = _BEING_TRACED.get()
    return part is not None and part.graph is tf_graphs.current_graph()


def defer_until_after_xla(
    function: Callable[..., None], *arguments: Any, buckets: Sequence[Sequence[tf.Tensor]] = ()
) -> None:
    """Has `function(*arguments)` run after the compiled part, or beside its last stages."""
    if part := _BEING_TRACED.get():
        position = len(part.graph.get_operations())
        part.deferred.append(_DeferredCall(function, arguments, buckets, position))


def split_step(model: keras.Model, step: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """`step` as a function that is to be traced without XLA, and compiles its own first part."""

    def in_two_parts(data: Any) -> Any:
        parts = []  # one for each trace: a function that creates variables is traced twice

        def compiled_part() -> Any:
            parts.append(part := _CompiledPart(tf_graphs.current_graph()))
            with scopes.assigned(_BEING_TRACED, part):
                return step(data), [call.arguments for call in part.deferred]

        # Trace it for XLA. Otherwise a loop's gradient keeps shapes in lists, which XLA refuses.
        function = tf.function(compiled_part, jit_compile=True, autograph=False)
        traced, part = function.get_concrete_function(), parts[-1]
        state = [v for optimizer in keras_models.optimizers_of(model) for v in optimizer.variables]
        if reason := _reason_not_to_split(part, [*model.trainable_variables, *state]):
            warnings.warn(
                f"The training step runs without XLA, because {reason}. Its results are "
                "right. Pass `jit_compile=False` to `compile` to silence this warning.",
                stacklevel=2,
            )
            return step(data)
        buckets = [bucket for call in part.deferred for bucket in call.buckets]
        calls: list[tf.Operation] = []
        logs, tensors = stages.run(traced, buckets, calls) if len(buckets) > 1 else traced()
        earlier = len(calls and calls[0].graph.get_operations())
        for call, arguments in zip(part.deferred, tensors, strict=True):
            call.function(*arguments)
        if calls:
            stages.send_before_later_stages(calls, calls[0].graph.get_operations()[earlier:])
        return logs

    return in_two_parts


def _reason_not_to_split(part: _CompiledPart, written: Sequence[keras.Variable]) -> str | None:
    ops = part.graph.get_operations()
    if len(part.deferred) > 1:
        return "it applies gradients more than once"
    if any(op.type.startswith("Horovod") for op in walk.nested_ops(ops)):
        return "it holds a collective of its own, such as synchronised batch normalization"
    handles = {id(variable.handle) for variable in written}
    updated = {inner.ref() for outer, inner in part.graph.captures if id(outer) in handles}
    later = [op for call in part.deferred for op in ops[call.position :]]
    if any(tensor.ref() in updated for op in later for tensor in op.inputs):
        return "it uses the weights or the optimizer's state after applying gradients"
    return None
