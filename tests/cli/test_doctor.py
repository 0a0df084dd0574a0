"""Each check can fail, and then names its fix. `tests/tutorials/scripts.py` runs all of them."""

import json
import re

import pytest
import tensorflow as tf

from tests.helpers import marks
from tf_mixed import cli, devices
from tf_mixed.autocasting.products import calls
from tf_mixed.cli.doctor import checks, machine, speed, training
from tf_mixed.optimizers import scaler, step, update


@pytest.mark.parametrize(
    ("name", "capability", "text"),
    [
        ("Tesla P100", (6, 0), "no tensor cores"),
        ("GeForce GTX 1660", (7, 5), "no tensor cores"),
        ("Tesla T4", (7, 5), "float16, but not for bfloat16"),
        ("NVIDIA H200", (9, 0), "float16 and bfloat16"),
    ],
)
def test_tensor_cores(name, capability, text):
    assert text in machine.describe({"device_name": name, "compute_capability": capability})


@pytest.mark.parametrize(
    ("seconds", "choice"),
    [
        ((1, 1, 0.95, 1), "float32"),
        ((2, 1.2, 1, 1.3), "bfloat16"),
        ((2, 1, 1, 1.05), "`autocast`, at 1.9"),
        ((2, 1.3, 1, 1.05), "`autocast`, at 1.9"),
        ((2, 1.05, 1, 2.5), "float16 with.* `autocast` runs at 0.8"),
    ],
)
def test_the_advice(seconds, choice):
    named = dict(zip(("float32", "wrapper", "bfloat16", "autocast"), seconds, strict=True))
    assert re.match(f"use {choice}", speed.choice(named))


def failure(check, *arguments):
    result = checks.attempt("a check", lambda: check(*arguments))
    assert not result.passed, result.text
    return result.text


def test_xla_that_cannot_compile(monkeypatch):
    assert machine.compiler() == "It compiles."
    uncompilable = lambda x, _: tf.numpy_function(abs, [x], tf.float32)  # noqa: E731
    monkeypatch.setattr(tf.Tensor, "__pow__", uncompilable)
    assert "TF_MIXED_NO_XLA=1" in failure(machine.compiler)


def test_a_missing_libdevice_gets_a_folder_that_has_it(monkeypatch, tmp_path):
    (folder := tmp_path / "nvidia/cuda_nvcc/nvvm/libdevice").mkdir(parents=True)
    (folder / "libdevice.10.bc").touch()
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(tf, "sqrt", lambda x: tf.debugging.check_numerics(x / 0, "It failed"))
    text = failure(machine.kernels)
    assert f"cuda_data_dir={folder.parents[1]}" in text and "does not help" in text


def test_a_cudnn_that_has_dropped_the_card():
    v100, t4 = ({"compute_capability": (7, minor)} for minor in (0, 5))
    assert "nvidia-cudnn-cu12<9.11" in failure(machine.check_cudnn, v100, (9, 11))
    machine.check_cudnn(v100, (9, 10))
    machine.check_cudnn(t4, (9, 11))


def test_a_convolution_that_overflows_within(monkeypatch):
    assert "within 0.0" in training.spike(compiled=False)
    run = calls.run

    def with_larger_intermediates(call, operands=None):
        result = run(call, operands)
        return result * 4 / 4 if result.dtype == tf.float16 else result

    monkeypatch.setattr(calls, "run", with_larger_intermediates)
    assert "keep_float32" in failure(training.spike, False)


def test_the_verdict_names_the_next_step():
    good, bad = checks.Check("versions", True, ""), checks.Check("device", False, "")
    assert "do not train here yet. Next, do what the line 'device'" in checks.verdict(
        [good, bad], False
    )
    assert "Next, run the doctor where you will train" in checks.verdict([good], False)


@pytest.mark.parametrize("method", [*training.METHODS[:2], *marks.full(training.METHODS[2:])])
def test_wrong_gradients(method, monkeypatch):
    right = scaler.Scaler.scale_to_undo
    monkeypatch.setattr(scaler.Scaler, "scale_to_undo", lambda *a: 1.05 * right(*a))
    assert "is off by 4." in failure(training.gradients, "convolutional", method, False)


def test_autocast_passes_although_it_has_no_loss_scale():
    assert "an overflow is skipped" in training.gradients("convolutional", "autocast", False)


def test_an_overflow_that_is_applied(monkeypatch):
    monkeypatch.setattr(update, "_check_each", lambda _: tf.constant(True))
    monkeypatch.setattr(step.xla, "is_worth_compiling", lambda _: False)
    assert "was not skipped" in failure(training.gradients, "convolutional", "autocast", False)


def test_a_failure_sets_the_exit_status_and_the_rest_still_runs(monkeypatch, capsys):
    monkeypatch.setattr(devices, "has_nvidia_card", lambda: True)
    monkeypatch.setattr(training, "MODELS", {})  # so the timing, which needs one, breaks
    assert cli.main(["doctor", "--json"]) == 1
    output = capsys.readouterr()
    report = {check["name"]: check for check in json.loads(output.out)}
    device, *timings = (check["text"] for check in report.values() if not check["passed"])
    assert "tensorflow[and-cuda]" in device and all("--json" in text for text in timings)
    assert "5 of 10 checks failed" in output.err
