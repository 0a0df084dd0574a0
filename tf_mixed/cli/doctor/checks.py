"""Runs the checks in order, and reports them."""

from __future__ import annotations

import itertools
import json
import os
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import tensorflow as tf

from tf_mixed import devices, finite
from tf_mixed.cli.doctor import machine, ranks, speed, training
from tf_mixed.errors import UserError
from tf_mixed.optimizers.per_layer.scaler import NO_LAYER_SCALES

_REPORT_IT = "Do not train here yet. Report it as a bug, with the output of `--json`."


class Check(NamedTuple):
    name: str
    passed: bool
    text: str  # what was found, and after a failure the fix


def attempt(name: str, check: Callable[[], str]) -> Check:
    """A check returns what it found, or raises a `UserError` that names the fix."""
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", NO_LAYER_SCALES)  # at cuDNN's recurrent ops
            return Check(name, True, check())
    except UserError as error:
        return Check(name, False, str(error))
    except Exception as error:  # a driver or a library may fail in any way
        cause = " ".join(str(error).split())[-300:]
        return Check(name, False, f"{type(error).__name__}: {cause} {_REPORT_IT}")


class _Report:
    def __init__(self, is_printed: bool) -> None:
        self.checks: list[Check] = []
        self.is_printed, self.among_ranks = is_printed, False

    @property
    def is_chief(self) -> bool:
        return not self.among_ranks or ranks.is_chief()

    def add(self, check: Check) -> bool:
        """Whether it passed on all ranks, so that they go on alike."""
        self.checks.append(check := Check(*ranks.worst(check)) if self.among_ranks else check)
        if self.is_printed and self.is_chief:
            print(f"{'ok' if check.passed else 'FAILED':6}  {check.name}: {check.text}", flush=True)
        return check.passed

    def run(self, name: str, check: Callable[..., str], *arguments: Any) -> bool:
        return self.add(attempt(name, lambda: check(*arguments)))


def _examine(report: _Report) -> None:
    if devices.launched_processes() > 1:
        joined = attempt("ranks", ranks.join)
        # Before the ranks first talk, at which TensorFlow takes its GPUs.
        pinned = attempt("pinning", ranks.pin) if joined.passed else None
        report.among_ranks = joined.passed
        if not (report.add(joined) and pinned and report.add(pinned)):
            return  # they would fight over a GPU
    report.run("versions", machine.versions)
    report.run("device", machine.device)
    if not report.run("kernels", machine.kernels):
        return  # nothing else can run
    if not report.run("XLA", machine.compiler):
        os.environ[devices.NO_XLA] = "1"  # so that the rest is tried as it would run after the fix
    has_xla = devices.may_use_xla()
    modes = sorted({False, has_xla})
    for model, method, compiled in itertools.product(training.MODELS, training.METHODS, modes):
        name = f"{model}, {method}, {'XLA' if compiled else 'no XLA'}"
        report.run(name, training.gradients, model, method, compiled)
    for compiled in modes:
        name = f"a spike in a convolution, {'XLA' if compiled else 'no XLA'}"
        report.run(name, training.spike, compiled)
    timings = speed.Timings()
    for model, compiled in itertools.product(speed.MODELS, reversed(modes)):
        name = f"{model}'s step, {'XLA' if compiled else 'no XLA'}"
        report.run(name, timings.measure, model, compiled)
    if timings.seconds:
        report.run("speed", timings.advice)
    if report.among_ranks:
        report.run("collective", ranks.collective)
        report.run("equal ranks", ranks.stay_equal, has_xla)
        report.run("bandwidth", ranks.bandwidth)


def verdict(checks: list[Check], among_ranks: bool) -> str:
    """With the next step."""
    if failed := [check.name for check in checks if not check.passed]:
        return (
            f"Verdict: do not train here yet. Next, do what the line {failed[0]!r} says, since one "
            "failure often causes the others, and run the doctor again."
        )
    if finite.on_cpu():
        return (
            "Verdict: all is right on this CPU, which serves to try float16 out but gains no "
            "speed. Next, run the doctor where you will train, on a node with a GPU."
        )
    step = "train as the line 'speed' says, with `tf_mixed.OverflowGuard()`."
    more = " For several GPUs, first run the doctor on those, under your launcher."
    return f"Verdict: this machine is ready. Next, {step}{more * (not among_ranks)}"


def run(json_path: str | None) -> None:
    """Raises a `UserError` if a check fails. With `json_path` "-", it prints JSON alone."""
    tf.get_logger().setLevel("ERROR")  # it takes several models in a row for retracing
    _examine(report := _Report(is_printed=json_path != "-"))
    if report.is_printed and report.is_chief:
        print(verdict(report.checks, report.among_ranks), flush=True)
    text = json.dumps([check._asdict() for check in report.checks], indent=2)
    if json_path == "-" and report.is_chief:
        print(text, flush=True)
    elif json_path and report.is_chief:
        Path(json_path).write_text(text + "\n", encoding="utf-8")
    if failed := [check.name for check in report.checks if not check.passed]:
        raise UserError(f"{len(failed)} of {len(report.checks)} checks failed, first: {failed[0]}.")
