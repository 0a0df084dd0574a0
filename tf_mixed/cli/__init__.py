"""The `tf-mixed` command.

Importing `tf_mixed` takes seconds, since it must register its classes with Keras. So `setup.py`
also installs this folder as `tf_mixed_cli`, and this file imports nothing until a command runs.
"""

from __future__ import annotations

import argparse
import importlib.metadata
import os
import sys
from collections.abc import Sequence
from pathlib import Path


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    if options.run in (_demo, _diagnose):  # the others need the log, which names missing libraries
        os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    from tf_mixed.errors import UserError

    try:
        options.run(options)
    except (UserError, OSError) as error:
        print("tf-mixed: error:", " ".join(str(error).split()), file=sys.stderr)
        return 1
    return 0


def count(text: str) -> int:
    if not 1 <= (number := int(text)) < 2**63:
        raise ValueError(f"A count must be a whole number of at least 1. Received: {text}")
    return number


def _demo(options: argparse.Namespace) -> None:
    from tf_mixed.cli.demo import compare, images

    folder = options.fashion_mnist
    compare.compare(images.fashion_mnist(folder) if folder else images.digits(), options.steps)


def _diagnose(options: argparse.Namespace) -> None:
    from tf_mixed.cli import diagnose

    diagnose.run(options)


def _doctor(options: argparse.Namespace) -> None:
    from tf_mixed.cli.doctor import checks

    checks.run(options.json)


def _install_horovod(options: argparse.Namespace) -> None:
    from tf_mixed.cli.horovod_setup import install

    install.install(options.source, options.rebuild)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("tf-mixed", description="Safe float16 training for Keras 3.")
    parser.add_argument(
        "--version", action="version", version=importlib.metadata.version("tf-mixed")
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    demo = commands.add_parser("demo", help="train with float32, stock Keras and tf_mixed")
    demo.add_argument(
        "--fashion-mnist", type=Path, metavar="FOLDER", help="use these IDX files, not the digits"
    )
    demo.add_argument("--steps", type=count, default=400, help="steps per run (default: 400)")
    demo.set_defaults(run=_demo)

    report = commands.add_parser("diagnose", help="show what float16 does to a saved model")
    report.add_argument("model", type=Path, help="a .keras file")
    report.add_argument("batch", type=Path, help="an .npz file of inputs and targets")
    report.add_argument(
        "--json", nargs="?", const="-", metavar="FILE", help="write JSON to FILE, or print only it"
    )
    report.add_argument("--plot", type=Path, metavar="FILE", help="save a plot, such as plot.png")
    report.add_argument("--loss", help="a Keras loss by name, in place of the model's")
    report.add_argument("--batch-size", type=count, default=32, help="(default: 32)")
    report.add_argument("--steps", type=count, default=8, help="batches at most (default: 8)")
    report.set_defaults(run=_diagnose)

    doctor = commands.add_parser("doctor", help="try this machine, or all ranks, before you train")
    doctor.add_argument(
        "--json", nargs="?", const="-", metavar="FILE", help="write JSON to FILE, or print only it"
    )
    doctor.set_defaults(run=_doctor)

    horovod = commands.add_parser("install-horovod", help="build Horovod for this TensorFlow")
    horovod.add_argument(
        "--source", type=Path, metavar="FILE", help="horovod-0.28.1.tar.gz, in place of a download"
    )
    horovod.add_argument("--rebuild", action="store_true", help="ignore the cached wheel")
    horovod.set_defaults(run=_install_horovod)
    return parser
