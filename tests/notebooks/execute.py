"""Executes each notebook into build/notebooks.

`make notebooks` runs the quick ones, and `make full-test` the others.
"""

import os
import shutil
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import nbformat
import psutil
import pytest

from tests.helpers import marks, tools
from tests.helpers.horovod.launch import ENVIRONMENT
from tests.notebooks.test_committed import COURSE, FIRST_RUN, check_outputs

QUICK = [path for path in COURSE if path.name[:2] in ("01", "04", "05", "07")]
OTHERS = [path for path in COURSE if path not in QUICK]
BUILD = tools.ROOT / "build/notebooks"


def test_the_first_run_installs_an_uploaded_archive(tmp_path):
    """As in Colab: the environment has TensorFlow, and the folder has a ZIP file."""
    venv.create(layer := tmp_path / "environment")
    (packages,) = layer.glob("lib/*/site-packages")
    (packages / "below.pth").write_text(sysconfig.get_path("purelib"))
    (folder := tmp_path / "content").mkdir()
    with zipfile.ZipFile(folder / "tf_mixed-main.zip", "w") as archive:
        for pattern in ("setup.py", "pyproject.toml", "README.md", "tf_mixed/**/*"):
            for path in tools.ROOT.glob(pattern):
                archive.write(path, "tf_mixed-main" / path.relative_to(tools.ROOT))
    BUILD.mkdir(parents=True, exist_ok=True)
    execute = [layer / "bin/python", "-c", "from nbclient.cli import main; main()"]
    command = [*execute, shutil.copy(FIRST_RUN, folder), "--output", copy := BUILD / FIRST_RUN.name]
    quiet = {"PIP_DISABLE_PIP_VERSION_CHECK": "1", "PYTHONPATH": ""}
    result = tools.run(command, 1200, **quiet, PATH=f"{layer}/bin:{os.environ['PATH']}")
    assert result.returncode == 0, result.stderr[-6000:]
    check_outputs(copy)
    assert [path.name.partition("-")[0] for path in packages.glob("*.dist-info")] == ["tf_mixed"]
    outputs = str([cell.get("outputs") for cell in nbformat.read(copy, 4).cells])
    assert "all is right on this CPU" in outputs and "One line mended" in outputs


@pytest.mark.parametrize("notebook", [*QUICK, *marks.full(OTHERS)], ids=lambda path: path.stem)
def test_it_runs_and_leaves_no_process(notebook, tmp_path):
    copy = BUILD / notebook.name
    BUILD.mkdir(parents=True, exist_ok=True)
    jupyter = Path(sys.executable).with_name("jupyter-execute")
    command = [*tools.on_loopback(), jupyter, notebook, "--output", copy]
    result = tools.run(command, 900, **ENVIRONMENT, IPYTHONDIR=str(tmp_path))
    assert result.returncode == 0, result.stderr[-6000:]
    check_outputs(copy)
    ours = [
        process
        for process in psutil.process_iter(["environ"])
        if (process.info["environ"] or {}).get("IPYTHONDIR") == str(tmp_path)
    ]
    assert not psutil.wait_procs(ours, timeout=10)[1]
