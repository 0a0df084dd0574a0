"""The machine's GPUs, where ops are placed, and whether XLA may compile for them."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import tensorflow as tf

NO_XLA = "TF_MIXED_NO_XLA"
# Set by horovodrun, Open MPI, MPICH and srun. mpirun starts its daemons by srun, so srun is last.
_SIZE_VARIABLES = ("HOROVOD_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS")
_TF32_LOCK = threading.RLock()


def on(device: str) -> contextlib.AbstractContextManager[Any]:
    """Like `tf.device`, but an empty name changes nothing. TensorFlow would take the CPU."""
    return tf.device(device) if device else contextlib.nullcontext()


def may_use_xla() -> bool:
    """Whether the package may compile where the user did not ask for it."""
    return os.environ.get(NO_XLA, "").lower() in ("", "0", "false")


def uses_tf32() -> bool:
    """From the A100 on, float32 products keep only float16's digits unless told otherwise."""
    return _has_tf32() and tf.config.experimental.tensor_float_32_execution_enabled()


@functools.cache
def _has_tf32() -> bool:
    details = map(tf.config.experimental.get_device_details, tf.config.get_visible_devices("GPU"))
    return any(card.get("compute_capability", (0, 0)) >= (8, 0) for card in details)


@contextlib.contextmanager
def without_tf32() -> Iterator[None]:
    """TensorFlow has one switch for all threads. So on such a card, they take turns."""
    with _TF32_LOCK if _has_tf32() else contextlib.nullcontext(), contextlib.ExitStack() as stack:
        if uses_tf32():
            tf.config.experimental.enable_tensor_float_32_execution(False)
            stack.callback(tf.config.experimental.enable_tensor_float_32_execution, True)
        yield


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
