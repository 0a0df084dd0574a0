"""How often `fit` retakes a step under `autocast`, and whether the gradients stay float32's."""

from __future__ import annotations

import keras
import numpy as np

import tf_mixed
from benchmarks.common import measuring, timing
from benchmarks.quality import training
from benchmarks.zoo import architectures, tasks
from tf_mixed.autocasting.delayed.scale_history import ScaleHistory
from tf_mixed.cli.demo import images


def _measured(optimizer: keras.Optimizer) -> str:
    return str(int(ScaleHistory.of(optimizer).divisors.numpy()[-1].sum()))


def _trained(task: tasks.Task) -> list[str]:
    model = tf_mixed.autocast(measuring.build(task.build, "float32"))
    optimizer = measuring.Adaptive(keras.optimizers.Adam(task.learning_rate))
    model.compile(optimizer, task.loss, jit_compile=True)
    rows = np.random.default_rng(0).integers(len(task.x), size=training.STEPS * task.batch_size)
    x, y = keras.tree.map_structure(lambda array: array[rows], (task.x, task.y))
    model.fit(x, y, task.batch_size, shuffle=False, verbose=0)
    score = f"{task.score(model):.1%}"
    return [task.name, score, str(optimizer.retaken_steps), _measured(optimizer)]


def _gradient_errors(name: str) -> list[str]:
    found = []
    for wrap in (None, measuring.Recorder, measuring.Adaptive):
        model, x, y, settings = measuring.build(architectures.REAL[name], "float32")
        model, recorder = tf_mixed.autocast(model) if wrap else model, measuring.Recorder()
        model.compile(wrap(recorder) if wrap is measuring.Adaptive else recorder, **settings)
        model.train_on_batch(x, y)
        found.append(np.concatenate([gradient.ravel() for gradient in recorder.gradients()]))
    errors = [f"{measuring.worst_error([gradient], found[:1]):.2%}" for gradient in found[1:]]
    return [name, *errors, _measured(model.optimizer)]


def retakes() -> None:
    data = images.fashion_mnist(training.FOLDER)
    rows = [_trained(make(data)) for make in (training.small_convnext, training.lora)]
    timing.table([f"{training.STEPS} steps", "accuracy", "retaken", "measured for good"], rows)
    header = ["error of the whole gradient", "measured", "delayed", "measured for good"]
    timing.table(header, list(map(_gradient_errors, architectures.REAL)))
