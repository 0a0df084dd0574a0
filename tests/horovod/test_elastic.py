"""Horovod's elastic driver, with real processes."""

import json
import sys

import keras
import numpy as np
import pytest

import tf_mixed.horovod as hvd
from tests.helpers import tools


@pytest.mark.slow
def test_a_rank_dies_and_another_joins(tmp_path):
    # A failure bars its host, so each rank gets another of this machine's names.
    (tmp_path / "hosts").write_text("localhost:1\n127.0.0.1:1\n")
    (script := tmp_path / "discover").write_text(f"#!/bin/sh\ncat {tmp_path}/hosts\n")
    script.chmod(0o755)
    addresses = 'ip link set lo up && ip address add 127.0.0.2/8 dev lo && exec "$@"'
    result = tools.run(
        [
            *("unshare", "-rn", "sh", "-c", addresses, "sh"),
            *(sys.executable, "-m", "horovod.runner.launch", "--gloo", "--network-interface", "lo"),
            *("-np", 2, "--min-np", 1, "--max-np", 2, "--host-discovery-script", script),
            *(sys.executable, tools.ROOT / "tests/helpers/horovod/elastic_job.py", tmp_path),
        ],
        timeout=420,
        HOROVOD_GLOO_TIMEOUT_SECONDS="120",
    )
    starts = {path.stem: json.loads(path.read_text()) for path in tmp_path.glob("*.json")}
    # Epoch, batch, ranks and skipped steps. Batch 2 was trained on, but not committed.
    expected = [[0, 0, 2, 0], [0, 2, 1, 1], [1, 2, 2, 2]]
    assert starts == {"127.0.0.1": expected, "127.0.0.2": expected[2:]}, result.stderr[-9000:]
    assert result.returncode == 0


def compiled():
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
    model.compile("sgd", "mse", run_eagerly=True)
    return model


@pytest.mark.parametrize("at_once", [1, 2])
def test_a_fit_passes_over_the_batches_that_are_done(at_once):
    model = compiled()
    model.steps_per_execution = at_once
    state = hvd.elastic.KerasState(model, batch=3, epoch=4)
    callbacks = [hvd.elastic.UpdateBatchStateCallback, hvd.elastic.UpdateEpochStateCallback]
    x = np.zeros((6, 1))
    model.fit(x, x, 1, 2, 0, [callback(state) for callback in callbacks])
    assert (model.optimizer.iterations.numpy(), state.epoch, state.batch) == (3 + 6, 6, 0)


def test_a_state_needs_its_variables():
    with pytest.raises(ValueError, match="needs a built model"):
        hvd.elastic.KerasState(keras.Sequential([keras.layers.Dense(1)]))
    with pytest.raises(ValueError, match="needs an `optimizer`"):
        hvd.elastic.KerasState(keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)]))
