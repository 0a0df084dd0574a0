"""Submits the batch scripts to a real Slurm. `make slurm-test` runs this file, as root."""

import json
import re
import sys
import tempfile
from pathlib import Path

import keras
import pytest

from tests.helpers import tools
from tests.helpers.cluster import Cluster, wait_until
from tests.helpers.horovod.launch import ENVIRONMENT
from tests.helpers.tutorials import samples

TWO_RANKS = {"one_node": ["--ntasks-per-node=2"], "many_nodes": ["--ntasks-per-node=1"]}
TRAINING = ["tutorials/classification.py", "--steps=400", "--batch-size=16"]
REPORT = """
import os, sys
sys.path.insert(0, "tutorials")
from course import ranks
import tf_mixed.horovod as hvd
hvd.init()
team = ranks.team()
gpus = os.environ["CUDA_VISIBLE_DEVICES"].split(",")
mine = os.environ["SLURMD_NODENAME"], gpus[hvd.local_rank()]
team.say(f"pinned: {sorted(team.gather([mine]))}")
"""


@pytest.fixture(scope="module")
def slurm():
    # Not pytest's folder, whose path is too long for a socket.
    with tempfile.TemporaryDirectory() as folder, Cluster(Path(folder)).running() as cluster:
        over_tcp = {"OMPI_MCA_btl": "self,tcp", "OMPI_MCA_btl_tcp_if_include": "lo"}
        cluster.environment.update(ENVIRONMENT, **over_tcp, PYTHON=sys.executable)
        yield cluster


def submit(slurm, script, folder, flags, arguments):
    path = f"tutorials/slurm/{script}.sbatch"
    command = ["sbatch", "--parsable", f"--output={folder}.log", *flags, path, *arguments]
    return slurm(*command, "--output", folder, cwd=tools.ROOT).strip()


def log_at_the_end(slurm, job, folder, state="COMPLETED"):
    ends = ("COMPLETED", "FAILED", "TIMEOUT")
    wait_until(lambda: slurm.field(job, "state") in ends, "the job to end")
    log = Path(f"{folder}.log").read_text()
    assert slurm.field(job, "state") == state, log
    return log


@pytest.mark.parametrize(
    ("script", "nodes"), [("one_node", ["node1"]), ("many_nodes", ["node1", "node2"])]
)
def test_each_rank_gets_a_gpu_of_its_own(slurm, script, nodes, tmp_path):
    (tmp_path / "report.py").write_text(REPORT)
    job = submit(slurm, script, tmp_path / "run", ["--ntasks-per-node=2"], [tmp_path / "report.py"])
    expected = [(node, gpu) for node in nodes for gpu in "01"]
    assert f"pinned: {expected}" in log_at_the_end(slurm, job, tmp_path / "run")


def test_one_node_needs_no_slurm_ntasks(slurm, tmp_path, monkeypatch):
    """Slurm 23.02.0 to 23.02.4 leave it unset. Bash reads BASH_ENV before the batch script."""
    (tmp_path / "unset").write_text("unset SLURM_NTASKS SLURM_NPROCS")
    monkeypatch.setitem(slurm.environment, "BASH_ENV", str(tmp_path / "unset"))
    (tmp_path / "report.py").write_text(f"{REPORT}assert 'SLURM_NTASKS' not in os.environ")
    job = submit(
        slurm, "one_node", tmp_path / "run", TWO_RANKS["one_node"], [tmp_path / "report.py"]
    )
    assert "pinned: [('node1', '0'), ('node1', '1')]" in log_at_the_end(
        slurm, job, tmp_path / "run"
    )


def test_the_starter_trains_on_two_nodes_and_resumes(slurm, tmp_path):
    data = samples.image_folders(tmp_path / "data", each=20)
    for epochs in (1, 2):
        command = ["sbatch", "--parsable", f"--output={tmp_path}/run.log", "--nodes=2"]
        script = ["--ntasks-per-node=1", "tutorials/starter.sbatch", data, f"--epochs={epochs}"]
        job = slurm(*command, *script, "--output", tmp_path / "run", cwd=tools.ROOT).strip()
        log = log_at_the_end(slurm, job, tmp_path / "run")
        assert f"{epochs - 1} epochs are done" in log and log.count(" lr: ") == 1, log


def test_a_run_that_is_requeued_at_its_time_limit_ends_as_an_unbroken_one(slurm, tmp_path):
    whole, broken = tmp_path / "whole", tmp_path / "in parts"
    job = submit(slurm, "one_node", whole, TWO_RANKS["one_node"], TRAINING)
    assert "Resuming" not in log_at_the_end(slurm, job, whole)

    # With five minutes in all, Slurm warns at once, and again after each restart.
    job = submit(slurm, "many_nodes", broken, [*TWO_RANKS["many_nodes"], "--time=5"], TRAINING)
    wait_until(lambda: slurm.field(job, "restartcnt") == "2", "two requeues")
    slurm("scontrol", "update", f"JobId={job}", "TimeLimit=60")
    log = log_at_the_end(slurm, job, broken)
    stops = re.findall(r"Stopped and saved at step (\d+)", log)
    assert len(stops) >= 2 and stops == re.findall(r"Resuming in .* at step (\d+)", log), log

    models = [keras.saving.load_model(folder / "model.keras") for folder in (whole, broken)]
    tools.assert_same(*(model.get_weights() for model in models))
    assert json.loads((broken / "result.json").read_text())["accuracy"] > 0.7


@pytest.mark.parametrize("script", TWO_RANKS)
def test_a_failed_run_is_not_requeued(slurm, script, tmp_path):
    arguments = [*TRAINING, "--data", tmp_path / "missing"]
    job = submit(slurm, script, tmp_path / "run", [*TWO_RANKS[script], "--time=5"], arguments)
    assert "No such file" in log_at_the_end(slurm, job, tmp_path / "run", "FAILED")
    assert slurm.field(job, "restartcnt") == "0"


def test_the_doctor_s_job_reports_on_both_nodes(slurm, tmp_path):
    script = tools.ROOT / "tutorials/slurm/doctor.sbatch"
    flags = ["--parsable", f"--output={tmp_path}/run.log", "--ntasks-per-node=1"]
    job = slurm("sbatch", *flags, script, cwd=tmp_path).strip()
    assert "2 ranks" in log_at_the_end(slurm, job, tmp_path / "run")
    report = json.loads((tmp_path / f"doctor-{job}.json").read_text())
    assert report and all(check["passed"] for check in report)
