"""Each tutorial from start to end, alone and on two ranks.

`make tutorials-test` runs this file, and `make full-test` the tests that are marked `full`.
"""

import functools
import json
import re
import sys

import h5py
import huggingface_hub
import keras
import numpy as np
import pytest

import consistency
import fields
import flan_t5
import segmentation
import tf_mixed
from benchmarks.quality import evidence, large, pretrained
from course.errors import UserError
from course.vision import fashion
from tests.helpers import marks, tools
from tests.helpers.horovod.launch import ENVIRONMENT, launch
from tests.helpers.tutorials import samples
from tf_mixed.cli.horovod_setup import loopback

PROGRAMS = tools.ROOT / "tests/helpers/tutorials/programs.py"
STARTER = tools.ROOT / "tutorials/starter.py"
BERT_PYTHON = tools.ROOT / ".venv-bert/bin/python"


def run(*programs, ranks=1, python=sys.executable):
    command = [python, PROGRAMS, json.dumps(programs, default=str)]
    result = tools.run(
        command if ranks == 1 else [*tools.on_loopback(), *loopback.command(ranks, command)], 600
    )
    assert result.returncode == 0, result.stderr[-6000:]
    return result.stdout


def saved_state(folder):
    arrays = []
    with h5py.File(folder / "checkpoint.weights.h5") as file:
        file.visititems(lambda _, x: arrays.append(x[()]) if isinstance(x, h5py.Dataset) else None)
    return arrays


def test_the_starter_learns_on_two_ranks(tmp_path):
    data = samples.image_folders(tmp_path / "data", each=50)
    result = launch("gloo", 2, STARTER, data, "--epochs=4", "--output", tmp_path)
    assert result.returncode == 0, result.stderr[-6000:]
    assert result.stdout.count("Epoch 4/4") == 1 and "val_accuracy: 1.0000" in result.stdout
    rates = [float(rate) for rate in re.findall(r" lr: ([\d.e-]+)", result.stdout)]
    assert rates == pytest.approx([0.75 * 2**0.5 * 1e-3, *[2**0.5 * 1e-3] * 3], abs=5e-5)
    model = keras.saving.load_model(tmp_path / "model.keras", compile=False)
    colours = np.float32(list(samples.COLOURS.values()))[:, None, None] * np.ones((64, 64, 1), "f")
    assert np.argmax(model(colours), -1).tolist() == [0, 1]


def test_fields_learn_in_raw_units_and_resume_on_fewer_ranks(tmp_path, capsys):
    pressure = np.random.default_rng(0).normal(1e5, 1e3, (25, 8, 8))
    rain = (1.03e5 - pressure) * 1e-8
    rain[:, :3] = np.nan
    for name, values in (("pressure", pressure), ("rain", rain)):
        np.save(tmp_path / name, values)
    flags = [
        "--inputs",
        f"{tmp_path}/pressure.npy",
        f"--target={tmp_path}/rain.npy",
        "--batch-size=4",
    ]
    run(["fields", *flags, "--epochs=20", "--output", tmp_path / "run"], ranks=2)
    on_two = samples.result(tmp_path / "run")
    model = keras.saving.load_model(tmp_path / "run/model.keras")
    errors = model(pressure[20:, ..., None]).numpy()[..., 0] - rain[20:]
    assert on_two["rmse"] == pytest.approx(np.sqrt(np.nanmean(errors**2)), 0.01)
    fields.main([*flags, "--epochs=30", f"--output={tmp_path / 'run'}"])
    assert re.findall(r"Epoch (\d+)", capsys.readouterr().out)[0] == "21"
    assert samples.result(tmp_path / "run")["rmse"] < on_two["rmse"] < np.nanstd(rain) / 2
    with pytest.raises(SystemExit, match="not finite"):
        fields.main([*flags, "--epochs=1", "--precision=stock", f"--output={tmp_path / 'stock'}"])


@pytest.mark.full
def test_classification_learns_from_records_on_two_ranks(tmp_path):
    data = samples.image_records(tmp_path / "data")
    flags = ["--model=resnet8", "--image-size=32", "--batch-size=4", "--learning-rate=.05"]
    command = [
        "classification",
        "--data",
        data,
        *flags,
        "--epochs=20",
        "--output",
        tmp_path / "run",
    ]
    output = run(["stop", tmp_path / "run"], command, command, ranks=2)
    assert "at step 1 of 40" in output and output.count("step 40/40") == 1
    assert samples.result(tmp_path / "run")["accuracy"] == 1


@pytest.mark.full
def test_the_elastic_run_outlives_a_rank(tmp_path):
    # A failure bars its host, so each rank gets another of this machine's names.
    (script := tmp_path / "discover").write_text("#!/bin/sh\necho localhost:1; echo 127.0.0.1:1\n")
    script.chmod(0o755)
    result = tools.run(
        [
            *("unshare", "-rn", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"),
            *(sys.executable, "-m", "horovod.runner.launch", "--gloo", "--network-interface", "lo"),
            *("-np", 2, "--min-np", 1, "--max-np", 2, "--host-discovery-script", script),
            *(sys.executable, PROGRAMS.with_name("dying.py"), "--epochs=2", "--output", tmp_path),
        ],
        timeout=600,
        HOROVOD_GLOO_TIMEOUT_SECONDS="120",
    )
    starts = re.findall(r"Ranks: (\d)\. They start at batch (\d+) of epoch (\d)", result.stdout)
    assert result.returncode == 0 and [n for n, *_ in starts] == ["2", "1"], result.stderr[-6000:]
    assert starts[1][1:] != starts[0][1:]
    data, model = fashion.load(), keras.saving.load_model(tmp_path / "model.keras")
    assert np.mean(np.argmax(model(data.x_test[..., None]), -1) == data.y_test) > 0.8


@pytest.mark.parametrize(
    ("name", "labels", "score"),
    [("segmentation", "masks", "mean IoU"), *marks.full([("detection", "boxes.json", "mAP")])],
)
def test_dense_prediction_learns_a_user_s_data(tmp_path, name, labels, score):
    data = [samples.squares(tmp_path) / "images", tmp_path / labels]
    flags = ["--image-size=32", "--batch-size=6", "--steps=80", "--output", tmp_path]
    run([name, "--data", *data, "--validation", *data, *flags])
    assert samples.result(tmp_path)[score] > 0.85
    assert (tmp_path / "scales.png").exists() == (name == "detection")


def test_segmentation_is_diagnosed_without_a_run(tmp_path, capsys):
    data = [str(samples.squares(tmp_path) / name) for name in ("images", "masks")]
    flags = ["--image-size=32", "--batch-size=2", f"--output={tmp_path / 'run'}"]
    segmentation.main(["--data", *data, *flags, "--diagnose"])
    output = capsys.readouterr().out
    assert "Verdict:" in output and "logits" in output and not (tmp_path / "run").exists()


@pytest.mark.full
def test_the_consistency_model_resumes_exactly_on_two_ranks(tmp_path):
    data = samples.image_folders(tmp_path / "data")
    command = [
        "consistency",
        "--data",
        data,
        "--width=4",
        "--batch-size=2",
        "--steps=6",
        "--output",
    ]
    whole, broken = tmp_path / "whole", tmp_path / "broken"
    output = run(
        [*command, whole], ["stop", broken], [*command, broken], [*command, broken], ranks=2
    )
    assert "at step 1 of 6" in output and (broken / "samples.png").exists()
    tools.assert_same(saved_state(broken), saved_state(whole))
    assert samples.result(broken)["skipped"] < 3


def test_a_custom_loop_that_skips_every_step_fails(tmp_path):
    flags = ["--data", samples.image_folders(tmp_path / "data"), "--width=4", "--batch-size=2"]
    with pytest.raises(UserError, match="lower --fixed-scale"):
        consistency.main(
            [*map(str, flags), "--steps=200", "--fixed-scale=1e9", f"--output={tmp_path}"]
        )
    assert not (tmp_path / "result.json").exists()


def test_ranks_that_horovod_cannot_see_are_refused(tmp_path):
    script = tools.ROOT / "tutorials/classification.py"
    command = [*tools.on_loopback(), sys.executable, script, "--output", tmp_path]
    result = tools.run(command, **ENVIRONMENT, PMI_SIZE="2")
    assert result.returncode == 1 and "each would train alone" in result.stderr


def test_pretrained_t5_under_autocast_has_float32_s_loss_and_gradients():
    task = pretrained.t5()
    model = task.build()
    exact_loss, exact = pretrained.first_step(task, model)
    loss, gradients = pretrained.first_step(task, tf_mixed.autocast(model))
    assert exact_loss < 2.5 and abs(loss / exact_loss - 1) < 0.002  # untrained, it would be over 10
    assert tools.worst_error(gradients, exact) < 0.02
    assert "185 of 193 products run in float16" in tf_mixed.autocast_summary(model)


def test_pretrained_t5_with_float16_weights():
    exact, task = large.t5("float32"), large.t5("float16")
    exact.model.set_weights(task.model.get_weights())
    tf_mixed.autocast(task.model)
    for each in (exact, task):
        large.with_adapters(each.model)
    (exact_loss, exact), (loss, gradients) = map(large.gradients, (exact, task))
    assert abs(loss / exact_loss - 1) < 0.002 and tools.worst_error(gradients, exact) < 0.02
    assert {weight.dtype for weight in task.model.non_trainable_weights} == {"float16"}


@pytest.mark.full
def test_the_lora_tutorial_learns_on_two_ranks(tmp_path):
    (texts := tmp_path / "texts.txt").write_bytes(
        "\ufeff".encode() + b"Soup is blue.\r\n \r\n" * 40
    )
    # The ranks have no network, so the model must be in the cache.
    needed = ["config.json", "model.safetensors", "tokenizer*.json"]
    huggingface_hub.snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=needed)
    flags = ["--length=8", "--batch-size=2", "--learning-rate=1e-3", "--output", tmp_path]
    output = run(["lora", texts, *flags], ranks=2, python=BERT_PYTHON)
    before, after = map(float, re.findall(r"loss is (\d+\.\d+)", output))
    # These are plain float32's losses. Below 2.6 its course is chaotic, so the run stops before.
    assert "40 texts" in output and (before, after) == pytest.approx((4.68, 2.82), abs=0.1)
    assert "Soup is blue." in output and (tmp_path / "adapters.lora.h5").exists()
    again = run(["lora", texts, *flags], python=BERT_PYTHON)
    resumed = float(re.findall(r"loss is (\d+\.\d+)", again)[1])
    assert "Epoch" not in again and resumed == pytest.approx(after, abs=0.01)


@pytest.mark.full
def test_the_t5_tutorial_learns(tmp_path, monkeypatch, capsys):
    """On one block of each stack, to save time."""
    monkeypatch.setattr(flan_t5, "t5", functools.partial(flan_t5.t5, depth=1))
    monkeypatch.setattr(flan_t5, "fortunes", lambda: [("soup", "food"), ("judge", "law")] * 10)
    flan_t5.main(["--epochs=12", f"--output={tmp_path}"])
    before, after = map(float, re.findall(r"'loss': ([\d.e-]+)", capsys.readouterr().out))
    assert after < before / 2 and (tmp_path / "model.weights.h5").exists()


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bert")
    made = tools.run([BERT_PYTHON, PROGRAMS.with_name("tiny_bert.py"), folder / "preset"])
    assert made.returncode == 0, made.stderr
    (folder / "films.csv").write_text("text,label\n" + "Good film,+\nBad film,-\n" * 20)
    return folder, ["--preset", folder / "preset", "--length=16"]


@pytest.mark.xdist_group("bert")
@pytest.mark.full
def test_bert_learns_classes_and_spans(bert):
    folder, flags = bert
    questions = [("which is good", "good film", 9), ("which is bad", "bad film", 0)] * 10
    spans = samples.squad(folder / "spans.json", "bad film good film", *questions)
    flags = [*flags, "--steps=150", "--learning-rate=.01", "--output"]
    run(
        ["bert_classification", "--data", folder / "films.csv", *flags, folder / "classes"],
        ["bert_spans", "--data", spans, "--validation", spans, *flags, folder / "spans"],
        python=BERT_PYTHON,
    )
    assert samples.result(folder / "classes")["accuracy"] == 1
    assert samples.result(folder / "spans")["exact match"] == 1


@pytest.mark.xdist_group("bert")
@pytest.mark.full
def test_bert_s_timing_table_has_every_way(bert):
    folder, flags = bert
    program = [BERT_PYTHON, "-m", "benchmarks.speed.bert_timing"]
    command = [*program, "--data", folder / "films.csv", *flags, "--steps=2"]
    result = tools.run([*tools.on_loopback(), *command], 600)
    rows = [line for line in result.stdout.splitlines() if "| float" in line]
    assert len(rows) == 6 and rows[0].endswith("| 1.00 |"), result.stderr[-6000:]


@pytest.mark.full
@pytest.mark.filterwarnings("ignore:A whole epoch had no update")  # the fixed scale overflows
def test_the_evidence_on_two_heads_and_its_resume(tmp_path, capsys):
    arguments = ["--tasks", "two-head", "--seeds=1", "--steps=400", "--output", str(tmp_path)]
    evidence.main(arguments)
    table = capsys.readouterr().out.split("##")[1]
    float32, stock, ours = (
        json.loads(next(tmp_path.glob(f"*-{name}-*")).read_bytes())
        for name in ("float32", "stockdynamic", "default")
    )
    exact = float32["score"]["accuracy"]
    assert abs(ours["score"]["accuracy"] - exact) < 0.01
    assert stock["score"]["accuracy"] < exact - 0.03
    assert ours["skipped"] <= 4 < stock["skipped"] and ours["flushed"] < 1e-3 < stock["flushed"]
    assert "| fixed |" in table and "not finite in 1 of 1" in table
    evidence.main(arguments)
    assert capsys.readouterr().out.strip() == f"##{table}".strip()


@pytest.mark.full
def test_the_doctor_passes_on_two_ranks(tmp_path):
    result = launch(
        "mpi", 2, "-m", "tf_mixed", "doctor", "--json", tmp_path / "a.json", timeout=900
    )
    assert result.returncode == 0, (result.stdout + result.stderr)[-6000:]
    report = json.loads((tmp_path / "a.json").read_text())
    assert len(report) == 34 == result.stdout.count("ok  ") and all(c["passed"] for c in report)
