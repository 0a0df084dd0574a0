"""The machine's GPUs, where ops are placed, and whether XLA may compile for them."""

from __future__ import annotations

import contextlib
import ctypes
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import tensorflow as tf

NO_XLA = "TF_MIXED_NO_XLA"
# Set by horovodrun, Open MPI, MPICH and srun. mpirun starts its daemons by srun, so srun is last.
_SIZE_VARIABLES = ("HOROVOD_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS")


def on(device: str) -> contextlib.AbstractContextManager[Any]:
    """Like `tf.device`, but an empty name changes nothing. TensorFlow would take the CPU."""
    return tf.device(device) if device else contextlib.nullcontext()


def may_use_xla() -> bool:
    """Whether the package may compile where the user did not ask for it."""
    return os.environ.get(NO_XLA, "").lower() in ("", "0", "false")


@contextlib.contextmanager
def without_tf32() -> Iterator[None]:
    """From the A100 on, float32 products keep only float16's digits unless told otherwise."""
    before = tf.config.experimental.tensor_float_32_execution_enabled()
    tf.config.experimental.enable_tensor_float_32_execution(False)
    try:
        yield
    finally:
        tf.config.experimental.enable_tensor_float_32_execution(before)


def has_nvidia_card() -> bool:
    """Whether the machine has one, even if TensorFlow lacks the libraries to use it."""
    return any(Path("/dev").glob("nvidia[0-9]*"))


def launched_processes() -> int:
    return next((int(os.environ[name]) for name in _SIZE_VARIABLES if name in os.environ), 1)


def uuid_of(gpu: tf.config.PhysicalDevice) -> str:
    """Identifies a GPU across processes. A scheduler may show each process its own as number 0."""
    driver, device = ctypes.CDLL("libcuda.so.1"), ctypes.c_int()
    uuid, index = ctypes.create_string_buffer(16), int(gpu.name.rpartition(":")[2])
    status = (
        driver.cuInit(0)
        or driver.cuDeviceGet(ctypes.byref(device), index)
        or driver.cuDeviceGetUuid_v2(uuid, device)  # it tells the parts of a divided card apart
    )
    if status:
        raise RuntimeError(f"CUDA's driver gave error {status} for {gpu.name}. Check `nvidia-smi`.")
    return uuid.raw.hex()
