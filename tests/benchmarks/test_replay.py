import functools
import gzip
import json

import jax
import numpy as np
import pytest

from benchmarks.counts import export, hlo, limits, replay
from benchmarks.zoo import workloads
from tests.helpers import tools
from tf_mixed.compare import modes


@pytest.mark.slow
@pytest.mark.parametrize(
    "method",
    ["stock", "per-layer", "dynamic+loop", pytest.param("autocast", marks=pytest.mark.slow)],
)
def test_a_replay_gives_tensorflow_s_numbers(method):
    wrapper, _, form = method.partition("+")
    model, batch = workloads.compiled(functools.partial(workloads.chain, 2), wrapper)
    with modes.cost_ignored():  # on a card, products this small would stay in float32
        program, values = export.program(model, batch, form)
    places = {
        i: kernel
        for kernel in model.weights[::2]
        for i, v in enumerate(values)
        if np.array_equal(v, kernel)
    }
    replayed, stepper = replay.Replay(program, values), workloads.Stepper.of(model, batch)
    for _ in range(3):
        assert replayed.step() == pytest.approx(float(stepper.step()["loss"]), rel=1e-4)
    assert replayed.applied == 3 and len(places) == 2
    for index, kernel in places.items():
        moved = np.array(replayed.arguments[index]) - values[index]
        assert tools.worst_error([moved], [kernel.numpy() - values[index]]) < 0.01


@pytest.mark.slow
def test_the_overflow_guard_adds_no_wait_for_the_host():
    def counted(form):
        program, _ = export.program(
            *workloads.compiled(lambda: workloads.chain(2), "dynamic"), form
        )
        return hlo.cost(replay.Replay(program).executable.hlo_modules()[0].to_string())

    plain, guarded, branched = map(counted, ["", "OverflowGuard", "conditional"])
    assert guarded.bytes > plain.bytes and guarded.waits == plain.waits < branched.waits


def test_the_script_runs_without_tensorflow(tmp_path):
    program, _ = export.program(*workloads.compiled(lambda: workloads.chain(1), "stock"))
    (tmp_path / "stock.json.gz").write_bytes(gzip.compress(json.dumps(program).encode()))
    code = (
        "import sys; sys.modules['tensorflow'] = None; "
        "from benchmarks.counts.replay import main; main()"
    )
    result = tools.run_python("-c", code, tmp_path, "--rounds", 2)
    assert result.returncode == 0 and "| stock |" in result.stdout, result.stderr


def test_a_program_s_kernels_bytes_and_waits_are_counted():
    def counted(function):
        return hlo.cost(jax.jit(function).lower(np.ones(1000, "float32")).compile().as_text())

    assert counted(lambda x: 2 * x + 1) == hlo.Cost(bytes=8000, kernels=1, waits=0)
    assert counted(lambda x: x.reshape(10, 100).astype("int8")).bytes == 5000
    branched = counted(lambda x: jax.lax.cond(x[0] > 0, jax.numpy.sort, jax.numpy.cumsum, x))
    assert branched.waits == 1 and branched.bytes > 8000


def test_a_count_that_passes_its_limit_is_named():
    stock = limits.Count(bytes=1000, kernels=100, waits=0, memory=1000)
    counts = {"stock": stock, "autocast": stock._replace(bytes=1040, memory=700)}
    assert limits.passed("transformer", "T4", counts) == []
    (failure,) = limits.passed("transformer", "H200", counts)
    assert "1.040 times stock's bytes" in failure
