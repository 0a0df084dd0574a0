"""What a tutorial trains, and how its quality is measured."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from course.batches import Examples
from course.ranks import Team


@dataclass(frozen=True)
class Task:
    build: Callable[[], keras.Model]  # under the global policy
    loss: Any
    train: Examples
    validation: Examples
    tally: Callable[[Any, Any], Any]  # what a batch's targets and outputs add to the scores
    scores: Callable[[list[Any]], dict[str, float]]  # from the tallies of all ranks
    settings: dict[str, Any] = field(default_factory=dict)  # such as the names of the classes

    def evaluate(self, model: keras.Model, batch_size: int, team: Team) -> dict[str, float]:
        # Each rank has gathered batch-norm statistics of its own, and the chief's are saved.
        team.broadcast(model.non_trainable_weights)
        tallies = []
        for x, y in self.validation.once(batch_size, team).prefetch(2):
            outputs = model.predict_on_batch(x)
            tallies.append(self.tally(tf.nest.map_structure(np.asarray, y), outputs))
        return self.scores(team.gather(tallies))


def classification(
    build: Callable[[], keras.Model],
    train: Examples,
    validation: Examples,
    classes: Sequence[str],
    **settings: Any,
) -> Task:
    """The task of a model that returns a logit for each class."""
    return Task(
        build,
        keras.losses.SparseCategoricalCrossentropy(from_logits=True),
        train,
        validation,
        tally=lambda y, logits: (logits.argmax(-1) == y) & np.isfinite(logits).all(-1),
        scores=lambda hits: {"accuracy": float(np.concatenate(hits).mean())},
        settings={**settings, "classes": list(classes)},
    )
