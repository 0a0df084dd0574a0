"""Whether XLA will compile the code that is being traced, and its barriers."""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Sequence

import tensorflow as tf
from tensorflow.compiler.tf2xla.ops import gen_xla_ops
from tensorflow.python.framework import config
from tensorflow.python.ops import control_flow_util

from tf_mixed import scopes
from tf_mixed.compat import tf_graphs


def in_xla() -> bool:
    """Whether the code being traced will be compiled by XLA."""
    graph = tf_graphs.current_graph()
    return graph is not None and bool(control_flow_util.GraphOrParentsInXlaContext(graph))


_COMPILED_LATER = contextvars.ContextVar("compiled_later", default=False)


def compiled_later() -> contextlib.AbstractContextManager[None]:
    """For code that is traced first, and handed to XLA afterwards."""
    return scopes.assigned(_COMPILED_LATER, True)


def will_be_compiled() -> bool:
    return in_xla() or _COMPILED_LATER.get()


def optimization_barrier(tensor: tf.Tensor) -> tf.Tensor:
    """Makes XLA compute `tensor` once and keep it, rather than anew in each consumer."""
    return shared_barrier([tensor])[0]


def shared_barrier(tensors: Sequence[tf.Tensor]) -> Sequence[tf.Tensor]:
    """XLA computes all of them before it uses any, and takes each for a new tensor."""
    return gen_xla_ops.xla_optimization_barrier(list(tensors)) if in_xla() else tensors


def entry(vector: tf.Tensor, index: int, hides_index: bool) -> tf.Tensor:
    """`vector[index]`. Kernels that differ only in a hidden index are compiled once for all."""
    if not (hides_index and in_xla()):
        return tf.reshape(tf.slice(vector, [index], [1]), [])
    hidden = optimization_barrier(tf.constant([index]))
    return tf.reshape(gen_xla_ops.xla_dynamic_slice(vector, hidden, [1]), [])


def must_be_deterministic() -> bool:
    """As after `enable_op_determinism()`, or with `TF_DETERMINISTIC_OPS=1`."""
    return bool(config.is_op_determinism_enabled())
