"""Writes compiled training steps as StableHLO, for `benchmarks.replay`.

python -m benchmarks.export FOLDER [--gpu] [--models ...] [--methods ...]
"""

from __future__ import annotations

import argparse
import functools
import gzip
import json
import re
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from benchmarks import workloads
from tf_mixed import retaking
from tf_mixed.casting import marking
from tf_mixed.fit import rollback

# A method without a suffix skips a step in the form that the package would choose.
METHODS = (
    *workloads.WRAPPERS,
    *(f"dynamic+{form}" for form in ("loop", "conditional", "selection")),
    "dynamic+OverflowGuard",
    "autocast+measuring",
)
_LARGEST_STORED = 1000


def program(
    model: keras.Model, batch: Any, form: str = "", gpu: bool = True
) -> tuple[dict[str, Any], list[np.ndarray]]:
    """One step as a `replay` program, and the values of its arguments."""
    inner = getattr(model.optimizer, "inner_optimizer", model.optimizer)
    take_step = model.train_step
    if form != "measuring" and marking.is_on(model):
        take_step = retaking.step_with_ledger(model, frozenset(), [])
    if form == "measuring":
        form = ""
    if form == "OverflowGuard":  # compiled here with the step, where `fit` runs it around that
        skips = rollback.Skips([model.optimizer.skipped_steps])
        form, take_step = "", rollback.around(take_step, model, skips)
    step = tf.function(take_step, jit_compile=True, autograph=False)
    model.optimizer.build(model.trainable_variables)
    with workloads.traced_for(gpu, form):
        concrete = step.get_concrete_function(batch)
        text = step.experimental_get_compiler_ir(batch)(stage="stablehlo")
    variables = {id(variable.handle): variable for variable in concrete.variables}
    captured = [variables.get(id(tensor), tensor) for tensor in concrete.captured_inputs]
    arguments = [*batch, *captured]
    values = [np.array(argument.numpy()) for argument in arguments]
    aliases = re.findall(r"parameter_number = (\d+) : i64}, output_index = array<i64: (\d+)>", text)
    return {
        # TensorFlow leaves in one op that is not StableHLO. A conversion to the same type will do.
        "stablehlo": text.replace("= mhlo.copy ", "= stablehlo.convert "),
        "arguments": [_recipe(value) for value in values],
        "feedback": [[int(argument), int(output)] for argument, output in aliases],
        "iterations": next(i for i, a in enumerate(arguments) if a is inner.iterations.value),
    }, values


def _recipe(value: np.ndarray) -> dict[str, Any]:
    """How to make a like array. The weights themselves would take hundreds of megabytes."""
    recipe: dict[str, Any] = {"shape": value.shape, "dtype": value.dtype.name}
    if value.size <= _LARGEST_STORED:
        return {**recipe, "values": value.ravel().tolist()}
    if value.dtype.kind in "iu":
        return {**recipe, "below": int(value.max()) + 1}
    return {**recipe, "mean": float(value.mean()), "deviation": float(value.std())}


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument(
        "--gpu", action="store_true", help="use the sizes and forms that suit a GPU"
    )
    parser.add_argument("--models", nargs="+", choices=workloads.MODELS, default=workloads.MODELS)
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=METHODS)
    options = parser.parse_args(arguments)
    for name in options.models:
        (options.folder / name).mkdir(parents=True, exist_ok=True)
        for method in options.methods:
            wrapper, _, form = method.partition("+")
            build = functools.partial(workloads.MODELS[name], options.gpu)
            exported, _ = program(*workloads.compiled(build, wrapper), form, options.gpu)
            path = options.folder / name / f"{method}.json.gz"
            path.write_bytes(gzip.compress(json.dumps(exported).encode()))
            print(f"{path}: {path.stat().st_size / 1e6:.2f} MB", flush=True)
            keras.backend.clear_session()


if __name__ == "__main__":
    main()
