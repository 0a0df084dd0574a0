"""`diagnose`."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Iterator
from typing import Any

import keras

from tf_mixed import floats, progress, transactions
from tf_mixed.autocasting import marking
from tf_mixed.autocasting.check import subjects
from tf_mixed.autocasting.check.checker import Checker, IncomparableError
from tf_mixed.autocasting.check.search import Fault
from tf_mixed.autocasting.weights import storage, widening
from tf_mixed.compare import batches, layer_names, modes, objectives, probe
from tf_mixed.compare.batches import Batch
from tf_mixed.compare.objectives import Objective
from tf_mixed.diagnosis import advice, measure, passes, remedy
from tf_mixed.diagnosis.report import LayerReport, Report
from tf_mixed.errors import UserError


def diagnose(
    model: keras.Model,
    x: Any,
    y: Any = None,
    *,
    loss: Any = None,
    batch_size: int = 32,
    steps: int = 8,
) -> Report:
    """Measures what float16 does to a model's activations and gradients, and says what to do.

    The model is left as it was. It runs in training mode, without dropout or other noise.

    Args:
        model: A float32 or mixed-precision model. A float32 one is judged as if it were built
            under the `"mixed_float16"` policy, unless it runs under `autocast`. One with int8 or
            16-bit weights is judged under `autocast`. One that has no `call` runs through its
            `train_step`, and must be compiled.
        x: Inputs, as for `fit`: arrays, a batched `tf.data.Dataset` or a `PyDataset`.
        y: Targets, unless `x` is a dataset.
        loss: A loss to use in place of the one that the model was compiled with, or a list or
            dictionary with one for each output.
        batch_size: For arrays. Use the size that you train with, since gradients depend on it.
        steps: How many batches to run at most.
    """
    with progress.shown("diagnose"), contextlib.ExitStack() as stack:
        data = batches.first_batches(model, x, y, batch_size, steps)
        if reason := advice.why_only_autocast(model):
            probe.build(model, data[0].x)
            stack.enter_context(_as_under_autocast(model))
        stack.enter_context(transactions.undone())
        if storage.is_cheap_to_promote(model):
            storage.promote_trained(model)
        return _report(model, data, loss, reason)


def _report(model: keras.Model, data: list[Batch], loss: Any, reason: str) -> Report:
    """`reason` says why the model is under `autocast`, unless the user has put it there."""
    objective, guess = _objective(model, loss, data[0])
    with probe.in_float32(model):  # the trace also builds what is not built
        effect = probe.traced(
            model, functools.partial(_watched, model, objective), data[0]
        ).lasting_effect()
    half = measure.float16_policies(model)
    progress.stage("trying layers in float32")
    advised = remedy.find(model, objective, {} if effect else half, data)
    measured = measure.measure(model, objective, half if effect else advised.runnable, data)
    rounding = _harmful_rounding(model, objective, data) if measured.reference_is_finite else []

    paths = {**layer_names.layer_paths(model), model: model.name}
    called = [layer for layer in measured.reference if layer is not model]
    ordered = {**dict.fromkeys(called), **measured.sums["one_scale"]}
    rows = [_row(layer, paths[layer], measured) for layer in ordered]
    overflow = next((x.name for x in called if _overflows(x, measured, x in half)), None)
    if overflow is None and _overflows(model, measured, False):  # in an op after the last layer
        overflow = [model, *called][-1].name
    hidden = (f.layer for f in advised.findings if f.kind == "overflow" and not f.backward)
    overflow = overflow or next((x.name for p in hidden for x in paths if paths[x] == p), None)
    optimizer, verdict, findings = advice.verdict(
        model, rows, measured, overflow, advised, rounding, reason
    )
    harmed = [paths[product.layer] for fault in rounding for product in fault.products]
    float32_layers = list(dict.fromkeys([*advised.float32_layers, *harmed]))
    warnings = advice.warnings_for(model, measured, paths)
    if effect and half:
        warnings.append(
            f"The report cannot say which layers need float32, since each trial would repeat the "
            f"side effect of the op {effect}. Diagnose a part of the model without that op."
        )
    if guess:
        warnings.append(f"The model has no loss, so {guess} was used. Compile it, or pass `loss`.")
    examples = sum(batch.size for batch in data)
    return Report(
        *(rows, overflow, float32_layers, optimizer, verdict, warnings),
        *(measured.one_scale, examples, findings),
    )


def _watched(model: keras.Model, objective: Objective, batch: Batch) -> None:
    with probe.watching(model):
        objective(batch)


def _harmful_rounding(model: keras.Model, objective: Objective, data: list[Batch]) -> list[Fault]:
    """What `fit` would find under `autocast`. Any way to use float16 rounds those products too."""

    def losses(batch: Batch) -> list[Any]:
        return [term.loss for term in objective(subjects.unpacked(batch))[1]]

    has_call, checker, faults = probe.has_call(model), Checker(model), []
    choices = [subjects.of_loss(model, "loss", losses)] if has_call else subjects.of_training(model)
    with _as_under_autocast(model), modes.cost_ignored(), contextlib.suppress(IncomparableError):
        for batch in map(subjects.as_step_data, data):
            faults += checker.check(choices, batch) + checker.check_inference(batch)
    return faults


@contextlib.contextmanager
def _as_under_autocast(model: keras.Layer) -> Iterator[None]:
    """Whatever its policies. Products that are moved to float32 meanwhile go back afterwards."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(transactions.undone())
        if not marking.is_on(model):
            widening.widen(model)
            stack.enter_context(probe.under_float32_policies(model))
            marking.set_dtype(model, "float16", ())
        yield


def _objective(model: keras.Model, loss: Any, batch: Batch) -> tuple[Objective, str | None]:
    """The objective, and the name of its loss if that had to be guessed."""
    if probe.has_call(model):
        function, guess = objectives.choose(model, loss, batch)
        return objectives.through_call(model, function), guess
    if loss is not None:
        raise UserError("The model has no `call`, so its `train_step` sets the loss. Omit `loss`.")
    return objectives.through_train_step(model), None


def _overflows(layer: keras.Layer, measured: measure.Measurements, in_float16: bool) -> bool:
    too_large = in_float16 and measured.reference[layer].activations.largest > floats.FLOAT16_MAX
    return too_large or measured.float16[layer].activations.largest == math.inf


def _row(layer: keras.Layer, path: str, measured: measure.Measurements) -> LayerReport:
    exact = measured.reference.get(layer) or measure.LayerRanges()
    sums = {
        method: by_layer[layer] for method, by_layer in measured.sums.items() if layer in by_layer
    }
    activations, gradients = (
        (r.smallest, r.largest) if r.largest else None for r in (exact.activations, exact.gradients)
    )
    return LayerReport(
        name=layer.name,
        path=path,
        activations=activations,
        gradients=gradients,
        headroom=passes.headroom(exact.activations.largest),
        underflow={method: float(flushed / size) for method, (*_, flushed, size) in sums.items()},
        error={method: _relative(error, norm) for method, (error, norm, *_) in sums.items()},
        exponents=passes.histogram(exact.exponents),
    )


def _relative(squared_error: float, squared_norm: float) -> float:
    if not math.isfinite(squared_error):
        return math.inf
    return math.sqrt(squared_error / squared_norm) if squared_norm > 0 else 0.0
