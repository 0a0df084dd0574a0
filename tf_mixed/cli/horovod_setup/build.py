"""Builds a Horovod wheel for the installed TensorFlow."""

from __future__ import annotations

import hashlib
import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

import tensorflow as tf
from rich.progress import Progress

from tf_mixed import devices
from tf_mixed.cli.horovod_setup import cuda
from tf_mixed.errors import UserError

VERSION = "0.28.1"
SHA256 = "92a43f5a94c43907a56805bad15f19700c62ffc83b7ca483f9e104e229f67ef0"
PIP = (sys.executable, "-m", "pip", "--disable-pip-version-check")

PATCH = Path(__file__).with_name("gpu_stream.cc")
# Horovod forgets the interface that it was given when it connects the ranks for their collectives.
# They would take the address of the host's name: a slow network, or on Debian the loopback.
_INTERFACE_FIX = (
    "assert(global_context.IsEnabled());",
    "assert(global_context.IsEnabled()); gloo_iface_ = global_context.gloo_iface_;",
)

_DEFAULTS = {
    "HOROVOD_WITH_TENSORFLOW": "1",
    "HOROVOD_WITHOUT_PYTORCH": "1",
    "HOROVOD_WITHOUT_MXNET": "1",
    # CMake 4 refuses the old minimum version that the bundled Gloo declares.
    "CMAKE_POLICY_VERSION_MINIMUM": "3.5",
}
# From GCC 13 on, the standard headers no longer bring these in for Horovod.
_MISSING_HEADERS = "-include cstdint -include stdexcept -include string"
_BUILD_TOOLS = ("setuptools<80", "wheel", "packaging", "cloudpickle", "psutil", "pyyaml")


def build_environment(user: Mapping[str, str]) -> dict[str, str]:
    """The user's settings on top of ours."""
    defaults = {
        name: value
        for name, value in _DEFAULTS.items()
        if user.get(name.replace("_WITHOUT_", "_WITH_")) != "1"
    }
    environment = {"MAKEFLAGS": f"-j{min(os.cpu_count() or 1, 8)}", **defaults, **user}
    environment["CXXFLAGS"] = f"{user.get('CXXFLAGS', '')} {_MISSING_HEADERS}".strip()
    has_gpu = devices.has_nvidia_card()
    return environment | cuda.settings(environment, has_gpu, _cache_root(environment))


def _cache_root(environment: Mapping[str, str]) -> Path:
    return Path(environment.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "tf_mixed"


def cache_folder(environment: Mapping[str, str]) -> Path:
    """Where the wheel for this TensorFlow, Python, MPI, patch and these settings is kept."""
    settings = sorted(
        (name, value)
        for name, value in environment.items()
        if name.startswith("HOROVOD_") or name in ("CC", "CXX", "CXXFLAGS")
    )
    mpi = shutil.which("mpicxx", path=environment.get("PATH"))
    # Horovod links to one of TensorFlow's libraries by its absolute path.
    libraries = (mpi, tf.sysconfig.get_lib(), sysconfig.get_config_var("SOABI"))
    patches = (PATCH.read_bytes(), _INTERFACE_FIX)
    digest = hashlib.sha256(repr((settings, libraries, patches)).encode()).hexdigest()
    return _cache_root(environment) / f"horovod-{VERSION}-tensorflow-{tf.__version__}-{digest[:12]}"


def build_wheel(folder: Path, environment: dict[str, str], source: Path | None = None) -> Path:
    """Builds the wheel into `folder`, where the log goes too."""
    _require_compiler(environment)
    folder.mkdir(parents=True, exist_ok=True)
    log = folder / "build.log"
    log.write_bytes(b"")
    with tempfile.TemporaryDirectory(prefix="tf-mixed-horovod-") as name:
        work = Path(name)
        if source is not None:
            _check_hash(source)
        environment = _with_build_tools(work / "tools", environment, log)
        tree = _unpack(source or _download(work, environment, log), work)
        command = [*PIP, "wheel", "-v", "--no-deps", "--no-build-isolation", "-w", name]
        run("Compiling Horovod", [*command, tree], environment, log)
        (wheel,) = work.glob("horovod-*.whl")
        # Move it in two steps, so that an interrupted copy never passes for a wheel.
        return Path(shutil.move(wheel, folder / "partial")).rename(folder / wheel.name)


def _require_compiler(environment: Mapping[str, str]) -> None:
    compiler = shlex.split(environment.get("CXX") or "c++")[0]
    for program, kind in ((compiler, "a C++ compiler"), ("make", "GNU Make")):
        if shutil.which(program, path=environment.get("PATH")) is None:
            raise UserError(
                f"Building Horovod needs {kind}, and `{program}` was not found. On Debian or "
                "Ubuntu, run `apt-get install g++ make`. On a cluster, try `module load gcc`."
            )


def _with_build_tools(tools: Path, environment: dict[str, str], log: Path) -> dict[str, str]:
    """Installs what the build needs beside the user's packages, not over them."""
    has_cmake = "HOROVOD_CMAKE" in environment or shutil.which("cmake")
    packages = [*_BUILD_TOOLS, *([] if has_cmake else ["cmake"])]
    run("Fetching build tools", [*PIP, "install", "--target", tools, *packages], environment, log)
    return {
        **environment,
        "PYTHONPATH": os.pathsep.join(filter(None, [str(tools), environment.get("PYTHONPATH")])),
        "PATH": os.pathsep.join([str(tools / "bin"), environment["PATH"]]),
    }


def _download(work: Path, environment: Mapping[str, str], log: Path) -> Path:
    # Given the hash, pip checks it before it runs any of the package's code.
    requirement = work / "requirement.txt"
    requirement.write_text(f"horovod=={VERSION} --hash=sha256:{SHA256}\n", encoding="utf-8")
    options = ["--no-deps", "--no-build-isolation", "--no-binary", "horovod", "--dest", str(work)]
    run("Downloading Horovod", [*PIP, "download", *options, "-r", requirement], environment, log)
    return work / f"horovod-{VERSION}.tar.gz"


def _check_hash(archive: Path) -> None:
    if not archive.is_file() or hashlib.sha256(archive.read_bytes()).hexdigest() != SHA256:
        raise UserError(
            f"{archive} is not Horovod {VERSION}'s source archive, whose SHA-256 is {SHA256}. "
            f"Download horovod-{VERSION}.tar.gz from PyPI again."
        )


def _unpack(archive: Path, work: Path) -> Path:
    shutil.unpack_archive(archive, work, "gztar")  # its hash was checked
    tree = work / f"horovod-{VERSION}"
    shutil.copyfile(PATCH, tree / "horovod" / "tensorflow" / "xla_mpi_ops.cc")
    gloo = tree / "horovod" / "common" / "gloo" / "gloo_context.cc"
    gloo.write_text(gloo.read_text(encoding="utf-8").replace(*_INTERFACE_FIX), encoding="utf-8")
    return tree


def run(
    title: str, command: Sequence[str | Path], environment: Mapping[str, str], log: Path
) -> None:
    """Runs a command with a progress bar in place of its output, which goes to `log`."""
    complaints = []
    with (
        Progress(transient=True) as progress,
        log.open("a", encoding="utf-8") as file,
        subprocess.Popen(
            command,
            env=environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            errors="replace",
        ) as process,
    ):
        progress.console.print(f"{title} ...")
        task, shown = progress.add_task(title, total=None), 0
        for line in process.stdout or ():
            file.write(line)
            if percent := re.match(r"\s*\[\s*(\d+)%\]", line):
                progress.update(task, total=100, completed=int(percent[1]))
                if not progress.console.is_terminal and int(percent[1]) >= shown + 10:
                    shown = int(percent[1])
                    progress.console.print(f"  {shown}%")
            elif re.search(r"(?i:\berror:)|Could NOT find|^\w+Error", line):
                complaints.append(line.strip())
    if process.returncode != 0:
        cause = f": {complaints[0][:300]}" if complaints else ""
        raise UserError(f"{title} failed{cause}. The whole log is in {log}.")
