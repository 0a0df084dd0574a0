"""The checks under `horovodrun`, `mpirun` or `srun`. Every rank runs each of them."""

from __future__ import annotations

import importlib
import time
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_mixed import finite
from tf_mixed.cli.doctor import training
from tf_mixed.errors import UserError
from tf_mixed.optimizers.adaptive import AdaptiveLossScaleOptimizer

# In GB/s. Below the first, gigabit Ethernet is likely carrying what a faster network should.
LEAST_BANDWIDTH = {"GPU": 0.2, "CPU": 0.002}


def _horovod() -> Any:
    try:
        return importlib.import_module("tf_mixed.horovod")
    except ImportError as error:
        raise UserError(str(error)) from None


def _device() -> str:
    return "CPU" if finite.on_cpu() else "GPU"


def join() -> str:
    (hvd := _horovod()).init()
    hvd.assert_all_joined()
    return f"{hvd.size()} ranks on {hvd.cross_size()} host(s) have joined."


def is_chief() -> bool:
    return bool(_horovod().rank() == 0)


def worst(check: tuple[str, bool, str]) -> tuple[str, bool, str]:
    """The result of the first rank that failed, or else the chief's."""
    with tf.device("CPU:0"):
        results = _horovod().allgather_object(tuple(check))
    for rank, (name, passed, text) in enumerate(results):
        if not passed:
            return name, False, f"On rank {rank}: {text}"
    return results[0]


def pin() -> str:
    return "Each rank has a GPU of its own." if _horovod().pin_gpu() else "No rank has a GPU."


def collective() -> str:
    hvd = _horovod()
    controller = "MPI" if hvd.mpi_enabled() else "Gloo"
    if _device() == "CPU":
        return f"Gradients go by {controller}."
    if not hvd.cuda_built() and not hvd.rocm_built():
        raise UserError(
            "Horovod was built for the CPU, so gradients pass through the host. Run "
            "`HOROVOD_GPU_OPERATIONS=NCCL tf-mixed install-horovod`."
        )
    return f"Gradients go by {'NCCL' if hvd.nccl_built() else 'MPI'}, and {controller} controls."


def stay_equal(compiled: bool) -> str:
    """Each rank has other data, and the last one a batch that overflows."""
    hvd = _horovod()
    model, (x, y) = training.built("convolutional", "mixed_float16", compiled)
    optimizer = hvd.DistributedOptimizer(AdaptiveLossScaleOptimizer(keras.optimizers.SGD(), 64.0))
    model.compile(optimizer, "mse", jit_compile=compiled)
    for factor in (1, 1, 1, np.inf if hvd.rank() == hvd.size() - 1 else 1, 1):
        model.train_on_batch(x * factor, y + hvd.rank())
    try:
        hvd.assert_in_sync([*model.trainable_variables, *optimizer.variables])
    except RuntimeError as error:
        raise UserError(
            f"{str(error).split('. ')[0]}. Give all ranks the same kind of GPU and the same "
            "versions. If they have those, report it as a bug, with the output of `--json`."
        ) from None
    applied, skipped = int(optimizer.iterations.numpy()), int(optimizer.skipped_steps.numpy())
    if not (applied and skipped):
        raise UserError(
            f"{applied} steps were applied and {skipped} skipped, and there should be some of "
            "each. Report it as a bug, with the output of `--json`."
        )
    return f"They hold equal weights and scales after {applied} steps and {skipped} skipped."


def bandwidth() -> str:
    hvd, device = _horovod(), _device()
    tensor, seconds = tf.ones(2**24 if device == "GPU" else 2**20), []
    for _ in range(6):
        start = time.perf_counter()
        float(hvd.allreduce(tensor, "bandwidth")[0])
        seconds.append(time.perf_counter() - start)
    rate = 4 * tensor.shape[0] / np.median(seconds[1:]) / 1e9
    found = f"An allreduce of {4 * tensor.shape[0] >> 20} MiB runs at {rate:.2g} GB/s."
    if rate < LEAST_BANDWIDTH[device]:
        raise UserError(
            f"{found} That is a slow network. Name the fast one in NCCL_SOCKET_IFNAME or to "
            "`horovodrun --network-interface`. NCCL_DEBUG=INFO shows which is in use."
        )
    return found
