"""A training run and its folder: how far it is, and when it reports, saves and stops."""

from __future__ import annotations

import argparse
import json
import math
import textwrap
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras
import tensorflow as tf

from course import fingerprints, scores
from course.batches import Examples, Order
from course.checkpoints import Checkpoint, replacing, save_uncompiled
from course.errors import UserError
from course.ranks import Team

SECONDS_BETWEEN_REPORTS = 10


class Run(keras.callbacks.Callback):
    """Call `resume`, give it to `fit` as the last callback, and call `finish`.

    Keras cannot begin inside an epoch, so `fit` is to take all the `steps_left` as one. This class
    counts the true epochs, and validates after each.

    Args:
        settings: What a resumed run must share with this one, beside the flags of `script.parser`.
        validation: The examples to validate on, with the function that scores the outputs.
    """

    def __init__(
        self,
        options: argparse.Namespace,
        team: Team,
        settings: dict[str, Any],
        train: Examples,
        validation: tuple[Examples, scores.Score] | None = None,
    ) -> None:
        super().__init__()
        self._options, self._team, self._folder = options, team, options.output
        self._settings, self._train, self._validation = settings, train, validation
        if classes := settings.get("classes"):
            team.say(f"{len(classes)} classes: {textwrap.shorten(str(classes), 200)}")
        self.global_batch = options.batch_size * team.size
        if train.size < self.global_batch:
            raise UserError(
                f"There are {train.size} training examples, fewer than one global batch of "
                f"{self.global_batch}. Lower --batch-size."
            )
        self.steps_per_epoch = train.size // self.global_batch
        self.last_step = options.steps or math.ceil(options.epochs * self.steps_per_epoch)
        self.step = self._saved_step = 0
        self._losses: list[float] = []
        self._reported_at: float | None = None

    @property
    def steps_left(self) -> int:
        return max(self.last_step - self.step, 0)

    def batches(self) -> tf.data.Dataset:
        """This rank's batches for the steps that are left."""
        options, team = self._options, self._team
        order = Order(options.batch_size, options.seed, self.step, team.rank, team.size)
        return self._train.shuffled(order).take(self.steps_left).prefetch(2)

    def schedule(self, default_peak: float) -> keras.optimizers.schedules.LearningRateSchedule:
        """A warm-up over the first twentieth of the run, and then a cosine down to zero."""
        peak, warmup = self._options.learning_rate or default_peak, self.last_step // 20 + 1
        return keras.optimizers.schedules.CosineDecay(
            peak / warmup, max(self.last_step - warmup, 1), warmup_target=peak, warmup_steps=warmup
        )

    def resume(self, model: keras.Model, sample: Any = None, state: Any = None) -> None:
        """Restores the chief's compiled model. The other ranks get its state by a broadcast.

        Args:
            sample: Inputs for the model, if there is no validation data to take them from.
            state: A compiled model that holds `model` and more, to be saved in its place.
        """
        options, team, state = self._options, self._team, state or model
        contents = list(self._train.contents)
        if self._validation:
            contents += self._validation[0].contents
            sample, _ = next(iter(self._validation[0].once(2, Team())))
        if not model.built:
            model(sample)
        if not state.optimizer.built:
            state.optimizer.build(state.trainable_weights)
        settings = {
            **self._settings,
            "training examples": self._train.size,
            "global batch": self.global_batch,
            "--precision": options.precision,
            "--seed": options.seed,
            "--learning-rate": options.learning_rate,
            "--data": _as_typed(getattr(options, "data", None)),
        }
        path, data = self._folder / "checkpoint.weights.h5", fingerprints.of_data(contents, team)
        self._checkpoint = Checkpoint(path, state, model, sample, data, settings, self.last_step)
        self.step = self._saved_step = team.on_chief(self._load)
        _seed_dropout(model, team.rank, self.step)
        team.say(
            f"{'Resuming' if self.step else 'Starting'} in {self._folder} at step {self.step} of "
            f"{self.last_step}, on {team.size} x {options.batch_size} examples a step."
        )

    def _load(self) -> int:
        self._folder.mkdir(parents=True, exist_ok=True)
        step = self._checkpoint.load()
        if step < self.last_step:
            (self._folder / "result.json").unlink(missing_ok=True)
        return step

    def on_train_begin(self, logs: Any = None) -> None:
        # Keras says so on the other ranks when the chief stops early.
        warnings.filterwarnings("ignore", "Your input ran out of data")

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        if self.after_step(float(logs["loss"])):
            self.model.stop_training = True  # the ranks' vote tells the others
        self.model.reset_metrics()
        if self.step % self.steps_per_epoch == 0 and self.steps_left:
            self._validate()

    def on_train_end(self, logs: Any = None) -> None:
        """Saves the last step, whether the run is finished or stops early."""

        def save() -> None:
            self._save()
            (self._folder / "stop").unlink(missing_ok=True)

        self._team.on_chief(save)
        if self.steps_left:
            self._team.say(f"Stopped and saved at step {self.step}.")

    def after_step(self, loss: float) -> bool:
        """Counts a step. On the chief, returns whether a file named `stop` asks for a stop."""
        self.step += 1
        if self._team.rank != 0:
            return False
        self._report(self._checkpoint.state.optimizer, loss)
        if self.step % self._options.save_every == 0 or self.step % self.steps_per_epoch == 0:
            self._save()
        return (self._folder / "stop").exists()

    def _report(self, optimizer: keras.Optimizer, loss: float) -> None:
        if not optimizer.last_step_skipped:
            self._losses.append(loss)
        now, before = time.monotonic(), self._reported_at
        if before is not None and now - before < SECONDS_BETWEEN_REPORTS and self.steps_left:
            return
        mean = sum(self._losses) / len(self._losses) if self._losses else math.nan
        rate = len(self._losses) * self.global_batch / (now - before) if before else None
        self._team.say(
            f"step {self.step}/{self.last_step}  epoch {self.step / self.steps_per_epoch:.2f}  "
            f"loss {mean:.4g}  skipped {int(optimizer.skipped_steps.numpy())}"
            + ("" if rate is None else f"  {rate:.1f} examples/s")
        )
        self._losses, self._reported_at = [], now

    def _save(self) -> None:
        if self.step > self._saved_step:
            self._checkpoint.save(self.step)
            self._saved_step = self.step

    def _validate(self) -> dict[str, float]:
        if not self._validation:
            return {}
        (examples, score), model, team = self._validation, self._checkpoint.model, self._team
        found = score(scores.predictions(model, examples, self._options.batch_size, team), team)
        text = "  ".join(f"{name} {value:.4f}" for name, value in found.items())
        team.say(f"validation at step {self.step}: {text}")
        return found

    def finish(self, measure: Callable[[], dict[str, float]] = dict) -> None:
        """If no step is left, writes the model, and last `result.json`, which marks the end.

        Args:
            measure: Called on the chief, for more figures to put into the result.
        """
        if self.steps_left:
            return
        team, model = self._team, self._checkpoint.model
        is_whole = fingerprints.config_of(model) is not None
        model_path = self._folder / ("model.keras" if is_whole else "model.weights.h5")
        result_path = self._folder / "result.json"
        if team.on_chief(lambda: model_path.exists() and result_path.exists()):
            team.say(f"The run was finished already, so {self._folder} is left as it is.")
            return
        skipped = int(self._checkpoint.state.optimizer.skipped_steps.numpy())
        result = {"steps": self.step, "skipped": skipped, **self._validate()}

        def write() -> None:
            content = {**result, **measure(), "settings": self._settings}
            save_uncompiled(model, model_path)
            with replacing(result_path) as path:
                text = json.dumps(content, indent=2, ensure_ascii=False)
                path.write_text(text + "\n", encoding="utf-8")

        team.on_chief(write)
        team.say(f"Finished. {model_path.name} and result.json are in {self._folder}.")
        if not is_whole:
            team.say("For a model.keras, give your classes a `get_config` and repeat the command.")


def _seed_dropout(model: keras.Model, rank: int, step: int) -> None:
    """Keras does not save a layer's random state, which is its seed and a count of its calls."""
    weights = {id(weight) for weight in model.weights}
    for state in model.variables:
        if id(state) not in weights:
            state.assign([(int(state.numpy()[0]) + rank) % 2**31, step])


def _as_typed(paths: Path | list[Path] | None) -> str | None:
    return " ".join(map(str, keras.tree.flatten(paths))) if paths else None
