"""Horovod's Keras API, working on Keras 3: `import tf_mixed.horovod as hvd`."""

import importlib.util
from typing import Any

if importlib.util.find_spec("horovod") is None:
    raise ImportError(
        "tf_mixed.horovod needs Horovod, which `pip install` cannot build for this TensorFlow. "
        "Run `tf-mixed install-horovod`."
    )
try:
    import horovod.tensorflow as _horovod
except Exception as error:  # a wrong build fails in the loader, with TensorFlow's own error types
    raise ImportError(
        f"Horovod is installed but does not load with this TensorFlow ({error}). "
        "Run `tf-mixed install-horovod`."
    ) from error

from tf_mixed.horovod import callbacks, elastic
from tf_mixed.horovod.collectives import (
    allgather,
    allreduce,
    alltoall,
    assert_all_joined,
    broadcast,
    broadcast_,
    broadcast_variables,
    grouped_allgather,
    grouped_allreduce,
    grouped_reducescatter,
    init,
    reducescatter,
)
from tf_mixed.horovod.loading import load_model
from tf_mixed.horovod.optimizer import DistributedOptimizer, PartialDistributedOptimizer
from tf_mixed.horovod.pinning import pin_gpu
from tf_mixed.horovod.sharing import assert_in_sync
from tf_mixed.horovod.tape import DistributedGradientTape, PartialDistributedGradientTape
from tf_mixed.sync_batch_norm import SyncBatchNormalization

__all__ = [
    "Adasum", "Average", "Compression", "DistributedGradientTape", "DistributedOptimizer", "Max",
    "Min", "PartialDistributedGradientTape", "PartialDistributedOptimizer", "ProcessSet", "Product",
    "Sum", "SyncBatchNormalization", "add_process_set", "allgather", "allgather_object",
    "allreduce", "alltoall", "assert_all_joined", "assert_in_sync", "broadcast", "broadcast_",
    "broadcast_object", "broadcast_variables", "callbacks", "ccl_built", "cross_rank", "cross_size",
    "cuda_built", "ddl_built", "elastic", "global_process_set", "gloo_built", "gloo_enabled",
    "grouped_allgather", "grouped_allreduce", "grouped_reducescatter", "init", "is_homogeneous",
    "is_initialized", "join", "load_model", "local_rank", "local_rank_op", "local_size",
    "local_size_op", "mpi_built", "mpi_enabled", "mpi_threads_supported", "nccl_built", "pin_gpu",
    "process_set_included_op", "rank", "rank_op", "reducescatter", "remove_process_set",
    "rocm_built", "shutdown", "size", "size_op", "start_timeline", "stop_timeline",
]  # fmt: skip
# The names that were not imported above are Horovod's own.
globals().update({name: getattr(_horovod, name) for name in __all__ if name not in globals()})

_FOR_TENSORFLOW_1 = {
    "broadcast_global_variables": "broadcast_variables",
    "broadcast_object_fn": "broadcast_object",
}


def __getattr__(name: str) -> Any:
    if name in _FOR_TENSORFLOW_1:
        raise AttributeError(
            f"tf_mixed.horovod does not support `{name}`. It needs TensorFlow 1. Use "
            f"`{_FOR_TENSORFLOW_1[name]}`."
        )
    raise AttributeError(f"module 'tf_mixed.horovod' has no attribute {name!r}")
