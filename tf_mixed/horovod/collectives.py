"""Horovod's collectives, taking Keras variables as well as tensors, arrays and numbers.

Where Horovod's Keras and TensorFlow modules order the arguments differently, the order is the Keras
module's, and the keywords of both are taken.
"""

from __future__ import annotations

import contextlib
import functools
import os
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar, cast

import horovod.tensorflow as raw
import tensorflow as tf

from tf_mixed import devices, floats, sync_batch_norm
from tf_mixed.autocasting.weights import storage
from tf_mixed.errors import UserError
from tf_mixed.fit import hooks
from tf_mixed.horovod import compression as float16
from tf_mixed.horovod import layer_state
from tf_mixed.horovod.team import Team

_Collective = TypeVar("_Collective", bound=Callable[..., Any])
# Horovod cannot send the keys, so their bits travel as the values. Seeds are uint32.
_CARRIERS = {tf.uint32: tf.int32, tf.uint64: tf.int64, tf.bfloat16: tf.int16}


def init(comm: Any = None, process_sets: Any = None) -> None:
    """Joins the job.

    Args:
        comm: A list of ranks, or an mpi4py communicator. By default, all ranks.
        process_sets: A list of `ProcessSet`s, or "dynamic" to allow `add_process_set`.
    """
    raw.init(comm, process_sets)
    hooks.install()
    sync_batch_norm.install()
    # Bound to one core, as `mpirun` may have it, TensorFlow runs one op at a time. It would then
    # start no allreduce before the backward pass has ended.
    is_bound = sys.platform == "linux" and len(os.sched_getaffinity(0)) == 1
    is_chosen = tf.config.threading.get_inter_op_parallelism_threads()
    if is_bound and not is_chosen and "TF_NUM_INTEROP_THREADS" not in os.environ:
        with contextlib.suppress(RuntimeError):  # TensorFlow has started already
            tf.config.threading.set_inter_op_parallelism_threads(2)


def assert_all_joined() -> None:
    """Raises unless Horovod sees all the processes that the launcher started. It follows `init`.

    A Horovod that lacks the launcher's MPI raises no error of its own, and each process is rank 0.
    """
    if (launched := devices.launched_processes()) > 1 and raw.size() != launched:
        raise UserError(
            f"{launched} processes were started, but Horovod sees {raw.size()}, so each would "
            "train alone. Launch with `horovodrun`, `mpirun` or `srun --mpi=pmix`. The last two "
            "need a Horovod that was built with that MPI."
        )


def check_op(op: int, compression: Any, team: Team) -> None:
    """Raises where Horovod would fail in its background thread, or without a message."""
    if op != raw.Adasum:
        return
    if compression is raw.Compression.fp16:
        raise ValueError("`hvd.Adasum` cannot be compressed. Leave `compression` out.")
    if not team.is_global:
        raise ValueError("`hvd.Adasum` spans all ranks. Leave `process_set` out.")
    if raw.is_initialized() and raw.size() > 1 and not raw.mpi_enabled():
        raise ValueError(
            "`hvd.Adasum` needs MPI, and this job runs on Gloo. Launch it with `mpirun` or "
            "`horovodrun --mpi`, or use `op=hvd.Average`."
        )
    if raw.is_initialized() and not raw.check_num_rank_power_of_2(raw.size()):
        raise ValueError(
            f"`hvd.Adasum` needs a power of two of ranks, and this job has {raw.size()}. Change "
            "their number, or use `op=hvd.Average`."
        )


def _tensor(value: Any) -> tf.Tensor:
    return tf.convert_to_tensor(floats.backend_value(value))


def _member_of(process_set: Any) -> Any:
    (team := Team(process_set)).require_registered()
    if not team.is_global and not process_set.included():
        raise ValueError(
            f"Rank {raw.rank()} is not in the `process_set` of ranks {process_set.ranks}. Call "
            "the collective under `if process_set.included():`."
        )
    return process_set


def _takes_tensor(function: _Collective) -> _Collective:
    """Lets `value` be called `tensor`."""

    @functools.wraps(function)
    def either(*args: Any, **kwargs: Any) -> Any:
        if "tensor" in kwargs:
            kwargs["value"] = kwargs.pop("tensor")
        return function(*args, **kwargs)

    return cast(_Collective, either)


def _like(results: Sequence[tf.Tensor], tensors: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    return [tf.cast(result, tensor.dtype) for result, tensor in zip(results, tensors, strict=True)]


@_takes_tensor
def allreduce(
    value: Any,
    name: str | None = None,
    average: bool | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    op: int | None = None,
    compression: Any = raw.Compression.none,
    *,
    device_dense: str = "",
    device_sparse: str = "",
    process_set: Any = raw.global_process_set,
    ignore_name_scope: bool = False,
) -> Any:
    """The average of `value` over the ranks, or what `op` says: `Sum`, `Min`, `Max` and so on."""
    if isinstance(name, bool):  # `average` stands second in `horovod.tensorflow`
        name, average = None, name
    op = raw.handle_average_backwards_compatibility(op, average)
    check_op(op, compression, team := Team(_member_of(process_set)))
    options = {
        "op": op,
        "prescale_factor": prescale_factor,
        "postscale_factor": postscale_factor,
        "process_set": process_set,
        "ignore_name_scope": ignore_name_scope,
    }
    if isinstance(value, tf.IndexedSlices):
        return raw.allreduce(value, device_sparse=device_sparse, **options)
    tensor = _tensor(value)
    wide = floats.widened(tensor)  # Horovod has no bfloat16, and a float16 sum overflows
    with devices.on(device_dense):
        if compression is raw.Compression.fp16 and tensor.dtype.is_floating:
            (result,) = float16.allreduce([wide * prescale_factor], op, name or "compressed", team)
            result *= postscale_factor
        else:
            result = raw.allreduce(wide, name=name, compression=compression, **options)
    return tf.cast(result, tensor.dtype)


def grouped_allreduce(
    tensors: Sequence[Any],
    average: bool | None = None,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Any = raw.Compression.none,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: Any = raw.global_process_set,
    ignore_name_scope: bool = False,
    name: str | None = None,
) -> list[Any]:
    """`allreduce` of each tensor, in one exchange if all are dense and of one format."""
    options: dict[str, Any] = {
        "op": raw.handle_average_backwards_compatibility(op, average),
        "device_dense": device_dense,
        "device_sparse": device_sparse,
        "compression": compression,
        "prescale_factor": prescale_factor,
        "postscale_factor": postscale_factor,
        "process_set": _member_of(process_set),
        "ignore_name_scope": ignore_name_scope,
    }
    dense = [_tensor(t) for t in tensors if not isinstance(t, tf.IndexedSlices)]
    wide = list(map(floats.widened, dense))
    is_uniform = len(dense) == len(tensors) and len({t.dtype for t in wide}) == 1
    if is_uniform and options["op"] != raw.Adasum and compression is not raw.Compression.fp16:
        return _like(raw.grouped_allreduce(wide, name=name, **options), dense)
    return [allreduce(t, name and f"{name}_{i}", **options) for i, t in enumerate(tensors)]


def _rows(tensor: tf.Tensor) -> tf.Tensor:
    return floats.widened(tensor[None] if tensor.shape.rank == 0 else tensor)


@_takes_tensor
def allgather(
    value: Any,
    name: str | None = None,
    ignore_name_scope: bool = False,
    process_set: Any = raw.global_process_set,
) -> tf.Tensor:
    """Every rank's `value`, concatenated along the first axis. Scalars become a vector."""
    tensor = _tensor(value)
    gathered = raw.allgather(_rows(tensor), name, ignore_name_scope, _member_of(process_set))
    return tf.cast(gathered, tensor.dtype)


def grouped_allgather(
    tensors: Sequence[Any],
    name: str | None = None,
    ignore_name_scope: bool = False,
    process_set: Any = raw.global_process_set,
) -> list[tf.Tensor]:
    """`allgather` of each of some tensors of one format, in one exchange."""
    given, members = list(map(_tensor, tensors)), _member_of(process_set)
    rows = list(map(_rows, given))
    return given and _like(raw.grouped_allgather(rows, name, ignore_name_scope, members), given)


def _check_uncompressed(compression: Any) -> None:
    if compression is raw.Compression.fp16:
        raise ValueError(
            "Horovod's `reducescatter` would sum in float16, which overflows. Leave `compression` "
            "out."
        )


@_takes_tensor
def reducescatter(
    value: Any,
    name: str | None = None,
    op: int = raw.Average,
    *,
    device_dense: str = "",
    compression: Any = raw.Compression.none,
    process_set: Any = raw.global_process_set,
    ignore_name_scope: bool = False,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> tf.Tensor:
    """This rank's share, along the first axis, of what `allreduce` would return."""
    _check_uncompressed(compression)
    tensor = _tensor(value)
    share = raw.reducescatter(
        *(floats.widened(tensor), device_dense, compression, op, name, _member_of(process_set)),
        *(ignore_name_scope, prescale_factor, postscale_factor),
    )
    return tf.cast(share, tensor.dtype)


def grouped_reducescatter(
    tensors: Sequence[Any],
    device_dense: str = "",
    compression: Any = raw.Compression.none,
    op: int = raw.Average,
    process_set: Any = raw.global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> list[tf.Tensor]:
    """`reducescatter` of each of some tensors of one format, in one exchange."""
    _check_uncompressed(compression)
    given = list(map(_tensor, tensors))
    shares = raw.grouped_reducescatter(
        *(list(map(floats.widened, given)), device_dense, compression, op),
        *(_member_of(process_set), prescale_factor, postscale_factor),
    )
    return _like(shares, given)


def alltoall(
    tensor: Any,
    splits: Any = None,
    name: str | None = None,
    ignore_name_scope: bool = False,
    process_set: Any = raw.global_process_set,
) -> Any:
    """Sends each rank a share of `tensor`'s rows, and concatenates the shares that arrive.

    With `splits`, the number of rows for each rank, it also returns the numbers that arrived.
    """
    given = _tensor(tensor)
    sizes = None if splits is None else tf.cast(splits, tf.int32)
    members = _member_of(process_set)
    result = raw.alltoall(floats.widened(given), sizes, name, ignore_name_scope, members)
    if splits is None:
        return tf.cast(result, given.dtype)
    return tf.cast(result[0], given.dtype), result[1]


@_takes_tensor
def broadcast(
    value: Any,
    root_rank: int,
    name: str | None = None,
    ignore_name_scope: bool = False,
    process_set: Any = raw.global_process_set,
) -> tf.Tensor:
    """The `value` of `root_rank`, on every rank. In a process set too, that is a global rank."""
    tensor = _tensor(value)
    arguments = (root_rank, name, ignore_name_scope, _member_of(process_set))
    if (carrier := _CARRIERS.get(tensor.dtype)) is None:
        return raw.broadcast(tensor, *arguments)
    return tf.bitcast(raw.broadcast(tf.bitcast(tensor, carrier), *arguments), tensor.dtype)


def broadcast_variables(
    variables: Iterable[Any],
    root_rank: int,
    process_set: Any = raw.global_process_set,
    inplace: bool = False,
) -> None:
    """Gives every rank the values of `root_rank`. The result is the same with `inplace`.

    It passes over the seeds in `model.variables`, so that ranks draw different dropout masks.
    """
    broadcast_(variables, root_rank, "broadcast_variable", process_set)


def broadcast_(
    variables: Iterable[Any],
    root_rank: int,
    name: str | None = None,
    process_set: Any = raw.global_process_set,
) -> list[tf.Tensor]:
    """Like `broadcast_variables`, and returns the variables' new values."""
    variables = list(variables)
    for index, variable in enumerate(variables):
        if not is_seed(variable):
            label = f"Horovod_{name or 'broadcast'}_{index}"
            with storage.loaded(None):
                variable.assign(broadcast(variable, root_rank, label, process_set=process_set))
    layer_state.after_broadcast(variables, Team(process_set))
    return list(map(_tensor, variables))


def is_seed(variable: Any) -> bool:
    """Whether it is the state of a `SeedGenerator`, or the `tf.Variable` behind that."""
    return "seed_generator_state" in variable.name
