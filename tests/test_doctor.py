"""Each check can fail, and then names its fix. `tests/tutorials/scripts.py` runs all of them."""

import json

import pytest
import tensorflow as tf

from tf_mixed import cli, devices
from tf_mixed.doctor import checks, machine, training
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
    [((1, 1, 0.95), "float32"), ((2, 1.2, 1), "bfloat16"), ((2, 1.05, 1), "float16 with")],
)
def test_the_advice(seconds, choice):
    named = dict(zip(("float32", "tf_mixed", "bfloat16"), seconds, strict=True))
    assert training.advice(named).startswith(f"Use {choice}")


def failure(check, *arguments):
    result = checks.attempt("a check", lambda: check(*arguments))
    assert not result.passed, result.text
    return result.text


def test_xla_that_cannot_compile(monkeypatch):
    assert machine.compiler() == "It compiles."
    uncompilable = lambda x, _: tf.numpy_function(abs, [x], tf.float32)  # noqa: E731
    monkeypatch.setattr(tf.Tensor, "__pow__", uncompilable)
    assert "TF_MIXED_NO_XLA=1" in failure(machine.compiler)


@pytest.mark.parametrize("method", training.METHODS)
def test_wrong_gradients(method, monkeypatch):
    right = scaler.Scaler.scale_to_undo
    monkeypatch.setattr(scaler.Scaler, "scale_to_undo", lambda *a: 1.05 * right(*a))
    assert "is off by 4." in failure(training.gradients, "convolutional", method, False)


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
    assert [name for name in report if not report[name]["passed"]] == ["device", "speed"]
    assert (
        "tensorflow[and-cuda]" in report["device"]["text"] and "--json" in report["speed"]["text"]
    )
    assert "2 of 4 checks failed" in output.err
