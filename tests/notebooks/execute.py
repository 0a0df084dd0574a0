"""Executes each notebook into build/notebooks.

`make notebooks` runs the quick ones, and `make full-test` the others.
"""

import sys
from pathlib import Path

import psutil
import pytest

from tests.helpers import marks, tools
from tests.helpers.horovod.launch import ENVIRONMENT
from tests.notebooks.test_committed import NOTEBOOKS, check_outputs

QUICK = [path for path in NOTEBOOKS if path.name[:2] in ("01", "04", "05", "07")]
OTHERS = [path for path in NOTEBOOKS if path not in QUICK]


@pytest.mark.parametrize("notebook", [*QUICK, *marks.full(OTHERS)], ids=lambda path: path.stem)
def test_it_runs_and_leaves_no_process(notebook, tmp_path):
    copy = tools.ROOT / "build/notebooks" / notebook.name
    copy.parent.mkdir(parents=True, exist_ok=True)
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
