"""Fine-tunes BERT to mark the answer to a question in a passage, from a SQuAD-format file.

The lines that use tf_mixed are marked "ours".
"""

from __future__ import annotations

import argparse
from collections.abc import Callable, Sequence

import keras
import numpy as np
import tensorflow as tf

import tf_mixed
from course import labels, ranks, script
from course.batches import Arrays
from course.errors import UserError
from course.run import Run
from course.scores import Predictions, Score
from course.text import bert, fortunes, squad, windows

WRAPPERS: dict[str, Callable] = {  # ours: what each --precision puts around the optimizer
    "per-layer": tf_mixed.AdaptiveLossScaleOptimizer,
    "dynamic": tf_mixed.DynamicLossScaleOptimizer,
    "float32": lambda inner: tf_mixed.FixedLossScaleOptimizer(inner, 1),  # only skips bad steps
}


def loss(targets: tf.Tensor, logits: tf.Tensor) -> tf.Tensor:
    """The targets of a window are its answer's first and last token, and its own number."""
    span, by_end = tf.cast(targets[:, :2], tf.int32), tf.transpose(logits, (0, 2, 1))
    return tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(span, by_end), 1)


def load(
    options: argparse.Namespace, team: ranks.Team
) -> tuple[bert.Preset, Arrays, Arrays, Score]:
    parts = labels.split(*script.read_data(options, squad.read) or (fortunes.questions(), None))
    preset = bert.Preset(options)
    train, validation = (windows.cut(part, preset.tokenizer, preset.length) for part in parts)
    placed = {window.question for window in train if window.span != (0, 0)}
    lost = {index for index, question in enumerate(parts[0]) if question.answers} - placed
    if lost:  # they would be taught as having no answer
        team.say(f"{len(lost)} answers fit into no window, and are left out. Raise --length.")
        train = [window for window in train if window.question not in lost]

    def arrays(cut: list[windows.Window]) -> Arrays:
        targets = np.array([(*window.span, number) for number, window in enumerate(cut)])
        return Arrays(preset.inputs([window.token_ids for window in cut]), targets)

    def score(batches: Predictions, team: ranks.Team) -> dict[str, float]:
        candidates = [
            (validation[number].question, *windows.best_span(validation[number], row))
            for targets, logits in batches
            for number, row in zip(targets[:, 2], logits, strict=True)
        ]
        return windows.scores(parts[1], team.gather(candidates))

    return preset, arrays(train), arrays(validation), score


def main(arguments: Sequence[str] | None = None) -> None:
    parser = script.parser("bert_spans", __doc__, epochs=1, batch_size=8)
    script.add_data(parser, "JSON", default="questions about Debian's fortunes")
    bert.add_flags(
        parser, "hf://distilbert/distilbert-base-cased-distilled-squad", lengths=(80, 384)
    )
    options = parser.parse_args(arguments)
    if ranks.launched() > 1:
        import tf_mixed.horovod as hvd

        hvd.init()  # ours
        hvd.pin_gpu()  # ours
    team = ranks.team()
    preset, train, validation, score = load(options, team)
    run = Run(options, team, {"task": "spans", **preset.settings}, train, (validation, score))

    keras.utils.set_random_seed(options.seed)
    policy = "float32" if options.precision == "float32" else "mixed_float16"
    keras.mixed_precision.set_global_policy(policy)
    model = preset.span_finder()
    rate = run.schedule(5e-5 * (run.global_batch / 16) ** 0.5)
    adam = keras.optimizers.AdamW(rate, weight_decay=0.01, global_clipnorm=1.0)
    adam.exclude_from_weight_decay(var_names=["bias", "beta", "gamma"])
    optimizer = WRAPPERS[options.precision](adam)  # ours
    guard = tf_mixed.OverflowGuard()  # ours
    callbacks = [guard, run]
    if team.size > 1:
        optimizer = hvd.DistributedOptimizer(optimizer)  # ours
    model.compile(optimizer, loss, jit_compile=True)

    run.resume(model)
    if steps := run.steps_left:
        data = run.batches()
        model.fit(data, steps_per_epoch=steps, shuffle=False, verbose=0, callbacks=callbacks)
    if guard.stopped:
        raise UserError(guard.message)
    run.finish()


if __name__ == "__main__":
    script.run(main)
