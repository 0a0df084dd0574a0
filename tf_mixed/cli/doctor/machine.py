"""What is installed, and what the device can do."""

from __future__ import annotations

import ctypes
import importlib.metadata
import os
import platform
import shlex
import sys
from pathlib import Path
from typing import Any

import keras
import tensorflow as tf

from tf_mixed import devices
from tf_mixed.cli.horovod_setup import cuda
from tf_mixed.errors import UserError

_FIRST_CUDNN_WITHOUT_VOLTA, _TURING = (9, 11), (7, 5)


def versions() -> str:
    found = {
        "tf_mixed": importlib.metadata.version("tf-mixed"),
        "TensorFlow": tf.__version__,
        "Keras": keras.__version__,
        "Python": platform.python_version(),
    }
    return ", ".join(f"{name} {version}" for name, version in found.items())


def device() -> str:
    if gpus := tf.config.get_visible_devices("GPU"):
        cards = list(map(tf.config.experimental.get_device_details, gpus))
        for card in cards:
            check_cudnn(card, _cudnn_version())
        return " ".join(map(describe, cards))
    if devices.has_nvidia_card():
        raise UserError(
            "This machine has an NVIDIA card, but TensorFlow does not see it. Run `pip install "
            "'tensorflow[and-cuda]'` (for a V100, with 'nvidia-cudnn-cu12<9.11') or load CUDA's "
            "and cuDNN's modules, and look at CUDA_VISIBLE_DEVICES. Under Slurm, ask for a GPU."
        )
    return f"No GPU. The {platform.machine()} CPU has no tensor cores, and emulates float16."


def _cudnn_version() -> tuple[int, int] | None:
    """Of the library that TensorFlow has loaded, be it pip's or a module's."""
    try:
        number = ctypes.CDLL("libcudnn.so.9").cudnnGetVersion()
    except OSError:
        return None
    return number // 10000, number // 100 % 100


def check_cudnn(card: dict[str, Any], cudnn: tuple[int, int] | None) -> None:
    is_old = card.get("compute_capability", _TURING) < _TURING
    if is_old and cudnn and cudnn >= _FIRST_CUDNN_WITHOUT_VOLTA:
        raise UserError(
            f"cuDNN {cudnn[0]}.{cudnn[1]} does not support this {card.get('device_name', 'GPU')}, "
            "so convolutions would fail: cuDNN 9.11 dropped the V100 and all older cards. Run "
            "`pip install 'nvidia-cudnn-cu12<9.11'`, as tf-mixed's extra `volta` does, or load a "
            "module of cuDNN 9.10."
        )


def describe(details: dict[str, Any]) -> str:
    name, capability = details.get("device_name", "GPU"), details.get("compute_capability")
    if capability is None:
        return f"{name}, which is not NVIDIA's. Its tensor cores are not known."
    # The GTX 16 series has the architecture of the T4, without its tensor cores.
    has_float16 = capability >= (7, 0) and "GTX 16" not in name
    cores = "float16 and bfloat16" if capability >= (8, 0) else "float16, but not for bfloat16"
    having = f"tensor cores for {cores}" if has_float16 else "no tensor cores"
    return f"{name}, of compute capability {capability[0]}.{capability[1]}, has {having}."


def kernels() -> str:
    """TensorFlow compiles these for a GPU when they first run, even with XLA turned off."""
    try:
        tf.exp(tf.sqrt(tf.ones(4))).numpy()
    except tf.errors.OpError as error:
        raise UserError(
            f"TensorFlow cannot compute a root: {_first_line(error)} {_cuda_advice()} Turning XLA "
            "off does not help."
        ) from error
    return "Plain ops run."


def compiler() -> str:
    if not devices.may_use_xla():
        return f"It is turned off by {devices.NO_XLA}."
    try:
        # On a GPU, a power needs libdevice.
        tf.function(lambda x: x**x, jit_compile=True, autograph=False)(tf.ones(4)).numpy()
    except tf.errors.OpError as error:
        raise UserError(
            f"It cannot compile: {_first_line(error)} {_cuda_advice()} Only if plain ops run can "
            f"you do without, by {devices.NO_XLA}=1 and `jit_compile=False`."
        ) from error
    return "It compiles."


def _first_line(error: tf.errors.OpError) -> str:
    return str(error.message.partition("\n")[0][:200])


def _cuda_advice() -> str:
    """It names a folder of this machine that has libdevice, if there is one."""
    homes = [Path(folder, "nvidia", "cuda_nvcc") for folder in sys.path] + cuda.homes(os.environ)
    home = next((home for home in homes if any(home.glob("nvvm/libdevice/libdevice*.bc"))), None)
    fix = "Run `pip install nvidia-cuda-nvcc-cu12`, which has both."
    if home:
        fix = f"Set XLA_FLAGS={shlex.quote(f'--xla_gpu_cuda_data_dir={home}')}, where libdevice is."
    return f"On a GPU that needs CUDA's `ptxas` and libdevice. {fix}"
