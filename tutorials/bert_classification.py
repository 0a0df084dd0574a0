"""Fine-tunes BERT to classify texts, from a CSV file or from a folder for each class."""

from __future__ import annotations

import argparse
from collections.abc import Sequence

from course import fitting, labels, ranks, script
from course.batches import Arrays
from course.task import Task, classification
from course.text import bert, fortunes, labelled


def add_flags(parser: argparse.ArgumentParser) -> None:
    script.add_data(parser, "PATH", default="four topics of Debian's fortunes")
    parser.add_argument("--text-column", default="text", metavar="NAME", help="(default: text)")
    parser.add_argument("--label-column", default="label", metavar="NAME", help="(default: label)")
    bert.add_flags(parser, "hf://distilbert/distilbert-base-uncased", lengths=(32, 128))


def load(options: argparse.Namespace, team: ranks.Team) -> Task:
    columns = options.text_column, options.label_column
    texts = script.read_data(options, lambda path: labelled.read(path, *columns))
    texts = texts or (fortunes.by_topic(), None)
    labelled.check_no_strays(texts[0])
    *parts, classes = labels.numbered(*texts)
    preset = bert.Preset(options)
    train, validation = (Arrays(preset.encode(part.items), part.labels) for part in parts)
    full = train.x["padding_mask"][:, -1].mean()
    team.say(f"{full:.0%} of the texts fill the --length of {preset.length} tokens, and end there.")
    return classification(
        lambda: preset.classifier(len(classes)), train, validation, classes, **preset.settings
    )


def main(arguments: Sequence[str] | None = None) -> None:
    parser = script.parser("bert_classification", __doc__, epochs=1, batch_size=16)
    add_flags(parser)
    options = parser.parse_args(arguments)
    team = ranks.join()
    fitting.fit(load(options, team), options, team, bert.optimizer, bert.peak_rate)


if __name__ == "__main__":
    script.run(main)
