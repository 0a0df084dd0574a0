"""`make test` runs the installer itself. These tests cover how it fails."""

import os
import sys
from pathlib import Path

import pytest

from tf_mixed import cli
from tf_mixed.cli.horovod_setup import build, cuda
from tf_mixed.errors import UserError


@pytest.fixture(autouse=True)
def empty_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))


def test_a_missing_compiler_gets_one_line(monkeypatch, capsys):
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert cli.main(["install-horovod"]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert "`no-such-compiler` was not found" in line and "apt-get install" in line


def test_a_source_with_another_hash_is_refused(tmp_path, capsys):
    (source := tmp_path / "horovod.tar.gz").write_bytes(b"other")
    assert cli.main(["install-horovod", "--source", str(source)]) == 1
    assert build.SHA256 in capsys.readouterr().err


def test_the_user_s_settings_win_and_get_a_wheel_of_their_own(monkeypatch):
    monkeypatch.setattr(cuda, "settings", lambda *_: {})
    settings = {"HOROVOD_GPU_OPERATIONS": "NCCL", "HOROVOD_WITH_PYTORCH": "1", "CXXFLAGS": "-O1"}
    ours, plain = build.build_environment(settings), build.build_environment({})
    assert ours["HOROVOD_GPU_OPERATIONS"] == "NCCL" and ours["CXXFLAGS"].startswith("-O1 -include")
    assert "HOROVOD_WITHOUT_PYTORCH" in set(plain) - set(ours)
    assert build.cache_folder(ours) != build.cache_folder(plain) == build.cache_folder(dict(plain))


def test_a_failed_build_names_its_first_error_and_its_log(tmp_path):
    command = [sys.executable, "-c", "print('[ 50%] a'); print('x.cc:1: error: no NCCL'); exit(2)"]
    with pytest.raises(UserError, match=r"Compiling failed: x.cc:1: error: no NCCL.*build.log"):
        build.run("Compiling", command, os.environ, tmp_path / "build.log")


def test_another_patch_gets_another_wheel(monkeypatch, tmp_path):
    before = build.cache_folder({})
    (patch := tmp_path / "patch.cc").write_bytes(build.PATCH.read_bytes() + b"\n")
    monkeypatch.setattr(build, "PATCH", patch)
    assert build.cache_folder({}) != before


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """Lays out files as on a machine with no CUDA of its own, and gives the settings for it."""
    monkeypatch.setattr(cuda, "SYSTEM_CUDA", tmp_path / "none")
    monkeypatch.setattr(cuda, "SYSTEM_NCCL", tmp_path / "none")
    monkeypatch.setattr(sys, "path", [str(tmp_path / "site")])

    def settings(*files, has_gpu=True, **user):
        for file in files:
            (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / file).touch(0o755)
        return cuda.settings({"PATH": str(tmp_path / "cuda/bin"), **user}, has_gpu, tmp_path / "c")

    return settings


NVCC, FROM_PIP = (
    "cuda/bin/nvcc",
    ["site/nvidia/nccl/include/nccl.h", "site/nvidia/nccl/lib/libnccl.so.2"],
)


def test_a_gpu_machine_builds_with_pip_s_nccl(machine, tmp_path):
    assert machine(NVCC, *FROM_PIP, has_gpu=False) == {}
    found = machine()
    assert found == machine() and found["HOROVOD_GPU_OPERATIONS"] == "NCCL"
    assert found["HOROVOD_CUDA_HOME"] == str(tmp_path / "cuda")
    assert Path(found["HOROVOD_NCCL_LIB"], "libnccl.so").resolve() == tmp_path / FROM_PIP[1]


def test_a_module_s_nccl_is_used_as_it_is(machine, tmp_path):
    files = ["nccl/include/nccl.h", "nccl/lib64/libnccl.so", "nccl/lib64/libnccl.so.2"]
    found = machine(NVCC, *files, LD_LIBRARY_PATH=f":{tmp_path}/nccl/lib64")
    assert found["HOROVOD_NCCL_LIB"] == str(tmp_path / "nccl/lib64")


@pytest.mark.parametrize(("files", "fix"), [(FROM_PIP, "module load cuda"), ([NVCC], "load nccl")])
def test_what_is_missing_is_named_before_the_build(machine, files, fix, capsys):
    assert machine(*files) == {}
    said = capsys.readouterr().out
    assert "for the CPU alone" in said and fix in said
    with pytest.raises(UserError, match=fix):
        machine(has_gpu=False, HOROVOD_GPU_OPERATIONS="NCCL")


def test_cuda_13_is_named_before_the_build_and_12_is_preferred(machine, tmp_path, capsys):
    machine(NVCC, "old/bin/nvcc", *FROM_PIP, has_gpu=False)
    for folder, release in (("cuda", "13.0"), ("old", "12.9")):
        text = f"#!/bin/sh\necho Cuda compilation tools, release {release}, V{release}.88\n"
        (tmp_path / folder / "bin/nvcc").write_text(text)
    machine()
    assert "does not run on a V100" in capsys.readouterr().out
    found = machine(CUDA_HOME=str(tmp_path / "cuda"), CUDA_PATH=str(tmp_path / "old"))
    assert found["HOROVOD_CUDA_HOME"] == str(tmp_path / "old")
    assert "Warning" not in capsys.readouterr().out
