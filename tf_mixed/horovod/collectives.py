"""Horovod's collectives, taking Keras variables as well as tensors, arrays and numbers."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable
from typing import Any

import horovod.tensorflow as raw
import tensorflow as tf

from tf_mixed import floats
from tf_mixed.horovod import compression as float16
from tf_mixed.horovod.naming import named, new_prefix


def init(comm: Any = None, process_sets: Any = None) -> None:
    """Joins the job. `comm` is as in Horovod: a list of ranks, or an mpi4py communicator."""
    if process_sets:
        raise ValueError("tf_mixed.horovod does not support `process_sets`. Leave it out.")
    if os.environ.get("HOROVOD_ELASTIC", "0") != "0":
        raise ValueError(
            "tf_mixed.horovod does not support `elastic` jobs. Launch with a fixed `-np`, and "
            "without `--host-discovery-script`."
        )
    raw.init(comm)


def require_all_ranks(process_set: Any) -> None:
    if process_set is not raw.global_process_set:
        raise ValueError("tf_mixed.horovod does not support `process_set`. Leave it out.")


def _tensor(value: Any) -> tf.Tensor:
    return tf.convert_to_tensor(floats.backend_value(value))


def allreduce(
    value: Any,
    name: str | None = None,
    average: bool | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    op: int | None = None,
    compression: Any = raw.Compression.none,
) -> Any:
    """The average of `value` over all ranks, or its sum, minimum or maximum, as `op` says."""
    op = raw.handle_average_backwards_compatibility(op, average)
    factors = {"prescale_factor": prescale_factor, "postscale_factor": postscale_factor}
    if isinstance(value, tf.IndexedSlices):
        return raw.allreduce(value, op=op, **factors)
    tensor = _tensor(value)
    wide = floats.widened(tensor)  # Horovod has no bfloat16, and a float16 sum overflows
    if compression is raw.Compression.fp16 and tensor.dtype.is_floating:
        (result,) = float16.allreduce([wide * prescale_factor], op, name or "compressed")
        result *= postscale_factor
    else:
        result = raw.allreduce(wide, op=op, name=name, compression=compression, **factors)
    return tf.cast(result, tensor.dtype)


def allgather(value: Any, name: str | None = None) -> tf.Tensor:
    """Every rank's `value`, concatenated along the first axis. Scalars become a vector."""
    tensor = _tensor(value)
    wide = floats.widened(tensor[None] if tensor.shape.rank == 0 else tensor)
    return tf.cast(raw.allgather(wide, name), tensor.dtype)


def reducescatter(value: Any, name: str | None = None, op: int = raw.Average) -> tf.Tensor:
    """This rank's share, along the first axis, of what `allreduce` would return."""
    tensor = _tensor(value)
    return tf.cast(raw.reducescatter(floats.widened(tensor), op=op, name=name), tensor.dtype)


def broadcast(value: Any, root_rank: int, name: str | None = None) -> tf.Tensor:
    """The `value` of `root_rank`, on every rank."""
    tensor = _tensor(value)
    # Horovod lacks these formats. Seed generators keep their state in the first.
    carrier = {tf.uint32: tf.int32, tf.uint64: tf.int64, tf.bfloat16: tf.int16}.get(tensor.dtype)
    if carrier is None:
        return raw.broadcast(tensor, root_rank, name)
    return tf.bitcast(raw.broadcast(tf.bitcast(tensor, carrier), root_rank, name), tensor.dtype)


def broadcast_variables(
    variables: Iterable[Any],
    root_rank: int,
    process_set: Any = raw.global_process_set,
    inplace: bool = False,
) -> None:
    """Gives every rank the values of `root_rank`. The result is the same with `inplace`."""
    require_all_ranks(process_set)
    for index, variable in enumerate(variables):
        variable.assign(broadcast(variable, root_rank, f"broadcast_variable_{index}"))


def maximum(tensor: tf.Tensor, name: str) -> tf.Tensor:
    with named(name) as naming:
        return raw.allreduce(tensor, op=raw.Max, **naming)


def differentiable_sum() -> Callable[[tf.Tensor], tf.Tensor]:
    """A sum over ranks whose backward pass has a stable name too."""
    prefix = new_prefix("sum")

    def total(tensor: tf.Tensor, direction: str) -> tf.Tensor:
        with named(f"{prefix}_{direction}") as naming:
            return raw.allreduce(tensor, op=raw.Sum, **naming)

    @tf.custom_gradient
    def summed(tensor: tf.Tensor) -> tuple[tf.Tensor, Callable[[tf.Tensor], tf.Tensor]]:
        return total(tensor, "forward"), lambda upstream: total(upstream, "backward")

    return summed
