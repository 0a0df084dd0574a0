import functools
import gzip
import json

import numpy as np
import pytest

from benchmarks import export, replay, workloads
from tests import tools


@pytest.mark.parametrize("method", ["stock", "per-layer", "dynamic+loop"])
def test_a_replay_gives_tensorflow_s_numbers(method):
    wrapper, _, form = method.partition("+")
    model, batch = workloads.compiled(functools.partial(workloads.chain, 2), wrapper)
    program, values = export.program(model, batch, form)
    replayed, stepper = replay.Replay(program, values), workloads.Stepper.of(model, batch)
    for _ in range(3):
        assert replayed.step() == pytest.approx(float(stepper.step()["loss"]), rel=1e-4)
    assert replayed.applied == 3
    for index, kernel in ((2, model.weights[0]), (4, model.weights[2])):
        moved = np.array(replayed.arguments[index]) - values[index]
        assert tools.worst_error([moved], [kernel.numpy() - values[index]]) < 0.01


def test_the_script_runs_without_tensorflow(tmp_path):
    program, _ = export.program(*workloads.compiled(lambda: workloads.chain(1), "stock"))
    (tmp_path / "stock.json.gz").write_bytes(gzip.compress(json.dumps(program).encode()))
    code = (
        "import sys; sys.modules['tensorflow'] = None; from benchmarks.replay import main; main()"
    )
    result = tools.run_python("-c", code, tmp_path, "--rounds", 2)
    assert result.returncode == 0 and "| stock |" in result.stdout, result.stderr
