"""Fine-tunes BERT to mark the answer to a question in a passage, from a SQuAD-format file."""

from __future__ import annotations

import argparse
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from course import fitting, labels, ranks, script
from course.batches import Arrays
from course.task import Task
from course.text import bert, fortunes, squad, windows


def loss(targets: tf.Tensor, logits: tf.Tensor) -> tf.Tensor:
    """The targets of a window are its answer's first and last token, and its own number."""
    span, by_end = tf.cast(targets[:, :2], tf.int32), tf.transpose(logits, (0, 2, 1))
    return tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(span, by_end), 1)


def load(options: argparse.Namespace, team: ranks.Team) -> Task:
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

    def candidates(targets: np.ndarray, logits: np.ndarray) -> list[tuple[int, float, slice]]:
        pairs = zip((validation[number] for number in targets[:, 2]), logits, strict=True)
        return [(window.question, *windows.best_span(window, row)) for window, row in pairs]

    return Task(
        preset.span_finder,
        loss,
        arrays(train),
        arrays(validation),
        tally=candidates,
        scores=lambda batches: windows.scores(parts[1], [c for batch in batches for c in batch]),
        settings={"task": "spans", **preset.settings},
    )


def main(arguments: Sequence[str] | None = None) -> None:
    parser = script.parser("bert_spans", __doc__, epochs=1, batch_size=8)
    script.add_data(parser, "JSON", default="questions about Debian's fortunes")
    bert.add_flags(
        parser, "hf://distilbert/distilbert-base-cased-distilled-squad", lengths=(80, 384)
    )
    options = parser.parse_args(arguments)
    team = ranks.join()
    fitting.fit(load(options, team), options, team, bert.optimizer, bert.peak_rate)


if __name__ == "__main__":
    script.run(main)
