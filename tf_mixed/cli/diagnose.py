"""`tf-mixed diagnose`."""

from __future__ import annotations

import argparse
import re
import warnings
import zipfile
from pathlib import Path

import keras
import tensorflow as tf

from tf_mixed.cli import npz
from tf_mixed.diagnosis.diagnose import diagnose
from tf_mixed.errors import UserError


def run(options: argparse.Namespace) -> None:
    _check_outputs(options)
    model = _load(options.model)
    x, y = npz.read(options.batch, model)
    try:
        report = diagnose(
            model, x, y, loss=options.loss, batch_size=options.batch_size, steps=options.steps
        )
    except UserError:
        raise
    except (TypeError, ValueError, tf.errors.OpError) as error:
        raise UserError(
            f"{options.batch} does not fit the model or its loss: {_gist(error)}"
        ) from None
    print(report.to_json() if options.json == "-" else report)
    if options.json not in (None, "-"):
        Path(options.json).write_text(report.to_json() + "\n", encoding="utf-8")
    if options.plot:
        try:
            report.plot(options.plot)
        except ValueError as error:
            raise UserError(f"Cannot write {options.plot}: {error}") from None


def _check_outputs(options: argparse.Namespace) -> None:
    taken = [options.model, options.batch]
    for flag, name in (("--json", options.json), ("--plot", options.plot)):
        if name in (None, "-"):
            continue
        if other := next((other for other in taken if _is_same(Path(name), other)), None):
            raise UserError(f"`{flag}` would overwrite {other}. Give it a file of its own.")
        taken.append(Path(name))


def _is_same(first: Path, second: Path) -> bool:
    exist = first.exists() and second.exists()
    return first.samefile(second) if exist else first.resolve() == second.resolve()


def _load(path: Path) -> keras.Model:
    if not path.exists():
        raise UserError(f"{path} does not exist.")
    # Safe mode does not cover the older .h5 format.
    if path.suffix != ".keras":
        raise UserError(f"{path} is not a .keras file. Save it with `model.save('model.keras')`.")
    if not zipfile.is_zipfile(path):
        raise UserError(f"{path} is truncated, or is no Keras model. Save or copy it again.")
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*optimizer")  # its state is not needed
            return keras.saving.load_model(path, safe_mode=True)
    except Exception as error:  # Keras raises whatever the damaged or unknown part raised
        in_python = "Load the model in Python, and call `tf_mixed.diagnose(model, x, y)` there."
        if unknown := re.search(r"Could not locate (?:class|function) '([^']+)'", str(error)):
            raise UserError(f"{path} needs the custom code '{unknown[1]}'. {in_python}") from None
        if "safe_mode" in str(error):
            raise UserError(
                f"{path} holds code, which safe mode does not run. {in_python}"
            ) from None
        raise UserError(f"{path} could not be loaded: {_gist(error)}") from None


def _gist(error: Exception) -> str:
    """The sentence that matters, which Keras sets in bold among much else."""
    message = error.message if isinstance(error, tf.errors.OpError) else str(error)
    text = message.split("[[{{node")[0].strip()
    bold = re.findall(r"\x1b\[1m([^\x1b]+)", text)
    return str(bold[-1] if bold else text.rsplit("\n\n", 1)[-1])[:400]
