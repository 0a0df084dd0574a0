"""Finds the CUDA compiler and the NCCL that a Horovod for GPUs is built with."""

from __future__ import annotations

import hashlib
import re
import shutil
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path

from tf_mixed.errors import UserError

SYSTEM_CUDA, SYSTEM_NCCL = Path("/usr/local/cuda"), Path("/usr")

TENSORFLOW_CUDA = 12  # of the wheels on PyPI

_TOO_NEW = (
    "From CUDA 13 on, a build does not run on a V100 or an older card, and needs a driver of "
    "version 580 or later, which TensorFlow does not. "
)
_OTHER_CUDA = (
    "To use CUDA 12, stop now with Ctrl-C, and load its module or set HOROVOD_CUDA_HOME to it."
)
_NO_NVCC = (
    "CUDA's compiler `nvcc` was not found, and `tensorflow[and-cuda]` does not bring it. Run "
    "`module load cuda/12`, or install conda-forge's `cuda-nvcc=12`, or set HOROVOD_CUDA_HOME."
)
_NO_NCCL = (
    "NCCL was not found. Run `pip install 'tensorflow[and-cuda]'` or `module load nccl`, or set "
    "HOROVOD_NCCL_HOME."
)


def settings(user: Mapping[str, str], has_gpu: bool, cache: Path) -> dict[str, str]:
    """What to add to the user's settings. It says which kind of build that gives."""
    asked = {value for name, value in user.items() if name.startswith("HOROVOD_GPU_")}
    if not (asked or has_gpu) or user.get("HOROVOD_GPU") == "ROCM":
        return {}
    if asked == {""}:
        print("Building for the CPU alone, as asked: gradients will pass through the host.")
        return {}
    try:
        found = _compiler(user) | (_nccl(user, cache) if "NCCL" in asked or not asked else {})
    except UserError as error:
        if asked:
            raise
        print(f"This machine has a GPU, but the build is for the CPU alone, and slower. {error}")
        return {}
    print(f"Building for GPUs, with the CUDA in {found['HOROVOD_CUDA_HOME']}.")
    if (release := _release(Path(found["HOROVOD_CUDA_HOME"]))) != TENSORFLOW_CUDA:
        print(
            f"Warning: that is CUDA {release}, and TensorFlow's is {TENSORFLOW_CUDA}. "
            f"{_TOO_NEW * (release > TENSORFLOW_CUDA)}{_OTHER_CUDA}"
        )
    return found if asked else {**found, "HOROVOD_GPU_OPERATIONS": "NCCL"}


def homes(user: Mapping[str, str]) -> list[Path]:
    """The folders that may hold a CUDA toolkit."""
    on_path = shutil.which("nvcc", path=user.get("PATH", ""))
    return _named(user, "HOROVOD_CUDA_HOME") or [
        *_named(user, "CUDA_HOME", "CUDA_PATH"),
        *([Path(on_path).resolve().parents[1]] if on_path else []),
        SYSTEM_CUDA,
    ]


def _release(home: Path) -> int:
    """The major version of its `nvcc`. One that does not tell is taken to fit."""
    try:
        text = subprocess.run([home / "bin" / "nvcc", "--version"], capture_output=True).stdout
    except OSError:
        return TENSORFLOW_CUDA
    return int(found[1]) if (found := re.search(rb"release (\d+)", text)) else TENSORFLOW_CUDA


def _compiler(user: Mapping[str, str]) -> dict[str, str]:
    """Of several toolkits, it takes the first that fits TensorFlow."""
    found = [home for home in homes(user) if (home / "bin" / "nvcc").is_file()]
    if home := min(found, key=lambda home: _release(home) != TENSORFLOW_CUDA, default=None):
        # Conda keeps the headers and the libraries only in that folder below.
        prefixes = [*home.glob("targets/*"), *_named(user, "CMAKE_PREFIX_PATH")]
        return {"HOROVOD_CUDA_HOME": str(home), "CMAKE_PREFIX_PATH": ":".join(map(str, prefixes))}
    raise UserError(_NO_NVCC)


def _nccl(user: Mapping[str, str], cache: Path) -> dict[str, str]:
    if "HOROVOD_NCCL_LIB" in user or "HOROVOD_NCCL_INCLUDE" in user:
        return {}
    # Pip's comes first, since TensorFlow loads that one into the same process.
    candidates = _named(user, "HOROVOD_NCCL_HOME") or [
        *(Path(folder, "nvidia", "nccl") for folder in sys.path),
        *_named(user, "NCCL_HOME", "NCCL_ROOT", "EBROOTNCCL", "CONDA_PREFIX"),
        Path(_compiler(user)["HOROVOD_CUDA_HOME"]),
        *(Path(folder).parent for folder in user.get("LD_LIBRARY_PATH", "").split(":") if folder),
        SYSTEM_NCCL,
    ]
    for home in candidates:
        files = [*home.glob("lib*/libnccl[._]*"), *home.glob("lib/*-linux-gnu/libnccl[._]*")]
        if files and (home / "include" / "nccl.h").is_file():
            return {"HOROVOD_NCCL_INCLUDE": str(home / "include"), **_linking(files, user, cache)}
    raise UserError(_NO_NCCL)


def _linking(files: list[Path], user: Mapping[str, str], cache: Path) -> dict[str, str]:
    folder = libraries = files[0].parent.absolute()
    if not {"libnccl.so", "libnccl_static.a"} & {file.name for file in files}:
        # CMake looks for those names alone, and pip's package has only libnccl.so.2.
        libraries = cache / f"nccl-{hashlib.sha256(bytes(folder)).hexdigest()[:12]}"
        libraries.mkdir(parents=True, exist_ok=True)
        (libraries / "libnccl.so").unlink(missing_ok=True)
        (libraries / "libnccl.so").symlink_to(files[0].absolute())
    flags = f'{user.get("LDFLAGS", "")} "-Wl,-rpath,{folder}"'.strip()
    return {"HOROVOD_NCCL_LIB": str(libraries), "LDFLAGS": flags}


def _named(user: Mapping[str, str], *names: str) -> list[Path]:
    return [Path(user[name]) for name in names if user.get(name)]
