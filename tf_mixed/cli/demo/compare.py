"""Runs the demo, and prints its table."""

from __future__ import annotations

import functools

import tensorflow as tf
from rich.console import Console
from rich.progress import Progress
from rich.table import Column, Table

from tf_mixed.cli.demo import examples, training, verdict
from tf_mixed.cli.demo.images import Images
from tf_mixed.cli.demo.training import AUTOCAST, FLOAT32, STOCK, WRAPPER, Method, Score

_LEGEND = (
    "right, loss: of the trained model, on examples that it has not seen.\n"
    "skipped: steps that the optimizer dropped, because a gradient was not finite."
)
_NEXT = (
    "`tf_mixed.diagnose(model, x, y)` tells which case your model is. This demo times nothing: "
    "float16 is faster only on a GPU, where `tf-mixed doctor` measures it."
)


def compare(images: Images, steps: int) -> None:
    tf.get_logger().setLevel("ERROR")  # it takes several models in a row for retracing
    console = Console(markup=False, highlight=False)
    # The optimizer protects gradients. The other two models go wrong before there is any.
    plan = [
        (examples.dense(images), (FLOAT32, STOCK, AUTOCAST, WRAPPER)),
        (examples.attention(images), (FLOAT32, STOCK, AUTOCAST)),
        (examples.houses(), (FLOAT32, STOCK, AUTOCAST)),
    ]
    console.print(f"Training {len(plan)} small models in float32 and float16, {steps} steps a run.")
    results: list[dict[Method, Score]] = []
    with Progress(console=console, transient=True) as progress:
        bar = progress.add_task("Training", total=steps * sum(len(methods) for _, methods in plan))
        advance = functools.partial(progress.advance, bar)
        for example, methods in plan:
            console.print(f"{example.name}: {example.about}.")
            results.append(
                {method: training.train(example, method, steps, advance) for method in methods}
            )

    figures = [Column(name, justify="right") for name in ("right", "loss", "skipped")]
    table = Table("model", "trained with", *figures)
    findings = []
    for (example, _), outcomes in zip(plan, results, strict=True):
        for method, (right, loss, skipped) in outcomes.items():
            table.add_row(example.name, method.name, f"{right:.1%}", f"{loss:.3f}", str(skipped))
        table.add_section()
        findings.append(f"{example.name}: {verdict.of_one(example, outcomes)}")
    console.print(table, _LEGEND)
    for paragraph in (*findings, _NEXT, verdict.of_all(results)):
        console.print(f"\n{paragraph}")
