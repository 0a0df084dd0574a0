"""`make test` runs the installer itself. These tests cover how it fails."""

import os
import sys

import pytest

from tf_mixed import cli
from tf_mixed.errors import UserError
from tf_mixed.horovod_setup import build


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


def test_the_user_s_settings_win_and_get_a_wheel_of_their_own():
    settings = {"HOROVOD_GPU_OPERATIONS": "NCCL", "HOROVOD_WITH_PYTORCH": "1", "CXXFLAGS": "-O1"}
    ours, plain = build.build_environment(settings), build.build_environment({})
    assert ours["HOROVOD_GPU_OPERATIONS"] == "NCCL" and ours["CXXFLAGS"].startswith("-O1 -include")
    assert "HOROVOD_WITHOUT_PYTORCH" in set(plain) - set(ours)
    assert build.cache_folder(ours) != build.cache_folder(plain) == build.cache_folder(dict(plain))


def test_a_failed_build_names_its_first_error_and_its_log(tmp_path):
    command = [sys.executable, "-c", "print('[ 50%] a'); print('x.cc:1: error: no NCCL'); exit(2)"]
    with pytest.raises(UserError, match=r"Compiling failed: x.cc:1: error: no NCCL.*build.log"):
        build.run("Compiling", command, os.environ, tmp_path / "build.log")
