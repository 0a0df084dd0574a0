"""Writes compiled training steps as StableHLO, for `benchmarks.counts.replay`.

python -m benchmarks.counts.export FOLDER [--gpu] [--models ...] [--methods ...]
"""

from __future__ import annotations

import argparse
import contextlib
import functools
import gzip
import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from benchmarks.counts import hlo
from benchmarks.zoo import workloads
from tf_mixed.autocasting.delayed import retaking
from tf_mixed.autocasting.delayed.scale_history import ScaleHistory
from tf_mixed.autocasting.delayed.tracking import AS_IN_ANY_LOOP, Measured
from tf_mixed.autocasting.products import fallback
from tf_mixed.compat import tf_graphs
from tf_mixed.fit import rollback
from tf_mixed.fit.runner import Runner
from tf_mixed.graph import effects
from tf_mixed.optimizers.base import wrappers_of

# A method without a suffix skips a step in the form that the package would choose.
METHODS = (
    *workloads.WRAPPERS,
    *(f"dynamic+{form}" for form in ("loop", "conditional", "selection")),
    "dynamic+OverflowGuard",
    "autocast+measuring",
    "autocast+measured",
    "autocast+anew",
)
# A step that cannot be retaken, and a batch that no scale serves. In the other two, every product
# has kept failing.
_MEASURED = {
    "measuring": AS_IN_ANY_LOOP,
    "float32": AS_IN_ANY_LOOP._replace(is_float32=True),
    "measured": Measured(AS_IN_ANY_LOOP.numbers),
    "anew": Measured(AS_IN_ANY_LOOP.numbers, AS_IN_ANY_LOOP.numbers),
}
_LARGE_MODELS = ("lora", "generate")  # these also take the methods in `workloads.STORED`
_LARGEST_STORED = 1000


def step_of_fit(model: keras.Model, measured: Measured = Measured()) -> Callable[[Any], Any]:  # noqa: B008
    """The step that `fit` runs, with its rollbacks, as one program.

    `fit` has them around the compiled step, and restores a refused step in a branch. Here each
    variable that it keeps for that is read and written in every step.
    """
    model.make_train_function()
    if not isinstance(runner := model.train_function, Runner):
        return model.train_step
    step = model.train_step
    if runner.attempts:
        history = ScaleHistory.of(wrappers_of(model)[0])
        step = retaking.step_with_tracker(model, history, measured, [])

    def retakable(batch: Any) -> Any:
        traced = rollback.trace(step, batch)
        if not tf_graphs.uses(traced.graph, history.report):
            return traced()
        written = effects.written_variables(traced.graph, rollback.REFUSES_ITSELF)
        handles = {id(handle) for handle, _ in written}
        variables = [variable for variable in traced.variables if id(variable.handle) in handles]
        snapshot, logs = rollback.Snapshot(variables), traced()
        snapshot.restore_if(runner.attempts.was_refused(), variables)
        return logs

    whole = retakable if runner.attempts else step
    whole = rollback.around(whole, model, runner.skips) if runner.skips else whole

    def with_stand_ins(batch: Any) -> Any:
        with runner.stand_ins.in_place() if runner.stand_ins else contextlib.nullcontext():
            return whole(batch)

    return with_stand_ins


def program(
    model: keras.Model, batch: Any, form: str = "", gpu: bool = True
) -> tuple[dict[str, Any], list[np.ndarray]]:
    """One step as a `replay` program, and the values of its arguments."""
    inner = getattr(model.optimizer, "inner_optimizer", model.optimizer)
    take_step = step_of_fit(model, _MEASURED.get(form, Measured()))
    form = "" if form in _MEASURED else form
    if form == "OverflowGuard":  # compiled here with the step, where `fit` runs it around that
        skips = rollback.Skips([model.optimizer.skipped_steps], restores_metrics=True)
        form, take_step = "", rollback.around(model.train_step, model, skips)
    step = tf.function(take_step, jit_compile=True, autograph=False)
    model.optimizer.build(model.trainable_variables)
    with workloads.traced_for(gpu, form):
        concrete = step.get_concrete_function(batch)
        text = _stablehlo(step, batch)
    arguments = [*tf.nest.flatten(batch), *_captured(concrete)]
    values = [np.array(argument.numpy()) for argument in arguments]
    aliases = re.findall(r"parameter_number = (\d+) : i64}, output_index = array<i64: (\d+)>", text)
    return {
        "stablehlo": text,
        "arguments": [_recipe(value) for value in values],
        "feedback": [[int(argument), int(output)] for argument, output in aliases],
        "iterations": next(i for i, a in enumerate(arguments) if a is inner.iterations.value),
    }, values


def without_values(model: keras.Model, batch: Any, form: str = "") -> dict[str, Any]:
    """A step for a card that can be counted, but not replayed."""
    take_step = step_of_fit(model, _MEASURED.get(form, Measured()))
    model.optimizer.build(model.trainable_variables)
    with workloads.traced_for(gpu=True):
        step = tf.function(take_step, jit_compile=True, autograph=False)
        return {"stablehlo": _stablehlo(step, batch)}


def _captured(concrete: Any) -> list[Any]:
    variables = {id(variable.handle): variable for variable in concrete.variables}
    return [variables.get(id(tensor), tensor) for tensor in concrete.captured_inputs]


def _stablehlo(function: Any, *arguments: Any) -> str:
    return hlo.without_copies(function.experimental_get_compiler_ir(*arguments)(stage="stablehlo"))


def next_token(method: str, large: bool) -> dict[str, Any]:
    """One trip of a loop that generates text."""
    model, _ = workloads.compiled(functools.partial(workloads.decoder, large), method)
    shape = (2, 1, 256, *model.blocks[0].key.kernel.shape[1:])
    caches = [tf.unstack(tf.zeros(shape, model.compute_dtype)) for _ in model.blocks]

    def step(*arguments: Any) -> Any:
        logits, updated = model.with_caches(*arguments)
        return tf.argmax(logits[0, 0]), updated

    function = tf.function(step, jit_compile=True, autograph=False)
    return _inference(function, (tf.constant([[1]]), caches, tf.constant(9)), large)


def prediction(model: keras.Model, batch: Any, form: str, gpu: bool) -> dict[str, Any]:
    """The step of `predict`, or with the form "measuring" a call in a function of the user's."""
    function = tf.function(model.predict_step, jit_compile=True, autograph=False)
    doubts = tf.Variable(0, dtype=tf.int64)
    with contextlib.nullcontext() if form else fallback.counted_in(doubts):
        return _inference(function, (batch[0],), gpu)


def _inference(function: Any, arguments: Any, gpu: bool) -> dict[str, Any]:
    with workloads.traced_for(gpu):
        concrete = function.get_concrete_function(*arguments)
        text = _stablehlo(function, *arguments)
    values = [np.array(x.numpy()) for x in (*tf.nest.flatten(arguments), *_captured(concrete))]
    return {"stablehlo": text, "arguments": list(map(_recipe, values)), "feedback": []}


def write(exported: dict[str, Any], folder: Path, method: str) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / f"{method}.json.gz"
    path.write_bytes(gzip.compress(json.dumps(exported).encode(), 1))
    print(f"{path}: {path.stat().st_size / 1e6:.2f} MB", flush=True)
    keras.backend.clear_session()


def _recipe(value: np.ndarray) -> dict[str, Any]:
    """How to make a like array. The weights themselves would take hundreds of megabytes."""
    recipe: dict[str, Any] = {"shape": value.shape, "dtype": value.dtype.name}
    if value.size <= _LARGEST_STORED:
        return {**recipe, "values": value.ravel().tolist()}
    if value.dtype.kind in "iu":
        return {**recipe, "below": int(value.max()) + 1}
    value = value.astype("float32")
    return {**recipe, "mean": float(value.mean()), "deviation": float(value.std())}


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument(
        "--gpu", action="store_true", help="use the sizes and forms that suit a GPU"
    )
    parser.add_argument("--predict", action="store_true", help="write the steps of `predict`")
    names = [*workloads.MODELS, "generate"]
    parser.add_argument("--models", nargs="+", choices=names, default=workloads.MODELS)
    parser.add_argument(
        "--methods", nargs="+", choices=[*METHODS, *workloads.STORED], default=METHODS
    )
    options = parser.parse_args(arguments)
    for name in options.models:
        for method in options.methods:
            wrapper, _, form = method.partition("+")
            if method in workloads.STORED and name not in _LARGE_MODELS:
                continue
            if name == "generate" and method not in (
                "float32",
                "stock",
                "autocast",
                *workloads.STORED,
            ):
                continue  # the others differ only in training
            if name == "generate":
                exported = next_token(wrapper, options.gpu)
            else:
                build = functools.partial(workloads.MODELS[name], options.gpu)
                model, batch = workloads.compiled(build, wrapper)
                if options.predict:
                    exported = prediction(model, batch, form, options.gpu)
                else:
                    exported, _ = program(model, batch, form, options.gpu)
            write(exported, options.folder / f"{name}{'-predict' * options.predict}", method)


if __name__ == "__main__":
    main()
