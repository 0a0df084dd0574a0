"""Fine-tunes BERT to classify texts, from a table, JSON Lines or a folder for each class.

The lines that use tf_mixed are marked "ours".
"""

from __future__ import annotations

import argparse
from collections.abc import Callable, Sequence

import keras

import tf_mixed
from course import labels, ranks, scores, script
from course.batches import Arrays
from course.errors import UserError
from course.run import Run
from course.text import bert, fortunes, labelled

WRAPPERS: dict[str, Callable] = {  # ours: what each --precision puts around the optimizer
    "per-layer": tf_mixed.AdaptiveLossScaleOptimizer,
    "dynamic": tf_mixed.DynamicLossScaleOptimizer,
    "float32": lambda inner: tf_mixed.FixedLossScaleOptimizer(inner, 1),  # only skips bad steps
}


def add_flags(parser: argparse.ArgumentParser) -> None:
    script.add_data(parser, "PATH", default="four topics of Debian's fortunes")
    add = parser.add_argument
    add("--text-column", default="text", metavar="NAME", help="(default: text)")
    add("--label-column", default="label", metavar="NAME", help="(default: label)")
    about = "a class whose name looks like a missing value, such as NA"
    add("--allow-label", action="append", default=[], metavar="NAME", help=about)
    bert.add_flags(parser, "hf://distilbert/distilbert-base-uncased", lengths=(32, 128))


def load(
    options: argparse.Namespace, team: ranks.Team
) -> tuple[bert.Preset, Arrays, Arrays, list[str]]:
    how = options.text_column, options.label_column, options.allow_label
    texts = script.read_data(options, lambda path: labelled.read(path, *how))
    texts = texts or (fortunes.by_topic(), None)
    labelled.check_no_strays(texts[0])
    *parts, classes = labels.numbered(*texts)
    preset = bert.Preset(options)
    train, validation = (Arrays(preset.encode(part.items), part.labels) for part in parts)
    full = train.x["padding_mask"][:, -1].mean()
    team.say(f"{full:.0%} of the texts fill the --length of {preset.length} tokens, and end there.")
    return preset, train, validation, classes


def adamw(rate: object) -> keras.Optimizer:
    adam = keras.optimizers.AdamW(rate, weight_decay=0.01, global_clipnorm=1.0)
    adam.exclude_from_weight_decay(var_names=["bias", "beta", "gamma"])
    return adam


def main(arguments: Sequence[str] | None = None) -> None:
    parser = script.parser("bert_classification", __doc__, epochs=1, batch_size=16)
    add_flags(parser)
    options = parser.parse_args(arguments)
    if ranks.launched() > 1:
        import tf_mixed.horovod as hvd

        hvd.init()  # ours
        hvd.pin_gpu()  # ours
    team = ranks.team()
    preset, train, validation, classes = load(options, team)
    settings = {**preset.settings, "classes": classes}
    run = Run(options, team, settings, train, (validation, scores.accuracy))

    keras.utils.set_random_seed(options.seed)
    policy = "float32" if options.precision == "float32" else "mixed_float16"
    keras.mixed_precision.set_global_policy(policy)
    model = preset.classifier(len(classes))
    adam = adamw(run.schedule(5e-5 * (run.global_batch / 16) ** 0.5))
    optimizer = WRAPPERS[options.precision](adam)  # ours
    guard = tf_mixed.OverflowGuard()  # ours
    callbacks = [guard, run]
    if team.size > 1:
        optimizer = hvd.DistributedOptimizer(optimizer)  # ours
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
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
