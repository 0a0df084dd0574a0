"""A resumed run keeps the best model from before its kill."""

import functools

import numpy as np
import pytest
from keras.callbacks import BackupAndRestore, LambdaCallback, ModelCheckpoint

import tf_mixed
from tests.helpers import tools
from tests.helpers.preempted import STEPS, built, fit

PEAK_FIRST, PEAK_LAST = (1.0, 2.0, 3.0), (1.0, 2.0, 0.5)


def run(folder, scores, killed_at=None, cast=tf_mixed.autocast, order=1):
    """Returns the weights after each epoch that it ran."""
    model = built("float32", cast=cast)
    model.compile("sgd", "mse")
    weights = {}

    def score(epoch, logs):
        logs["val_loss"], weights[epoch] = np.float32(scores[epoch]), model.get_weights()

    best = ModelCheckpoint(folder / "best.weights.h5", save_best_only=True, save_weights_only=True)
    files = [best, BackupAndRestore(folder / "backup")][::order]
    fit(model, LambdaCallback(on_epoch_end=score), *files, killed_at=killed_at)
    return weights


def best_of(folder):
    (model := built("float32", 1)).load_weights(folder / "best.weights.h5")
    return model.get_weights()


@pytest.mark.parametrize(("scores", "epoch", "order"), [(PEAK_FIRST, 0, 1), (PEAK_LAST, 2, -1)])
def test_only_a_better_model_replaces_it(scores, epoch, order, tmp_path):
    once = functools.partial(run, tmp_path, scores, order=order)
    weights = once(STEPS + 1) | once(STEPS + 1) | once()
    assert list(weights) == [0, 1, 2]
    tools.assert_same(best_of(tmp_path), weights[epoch])
    assert not (tmp_path / "backup").exists()


def test_stock_keras_loses_it(tmp_path):
    once = functools.partial(run, tmp_path, PEAK_FIRST, cast=lambda model: model)
    weights = once(STEPS + 1) | once()
    tools.assert_same(best_of(tmp_path), weights[1])


@pytest.mark.parametrize("lost", ["best.weights.h5", "backup/*"])
def test_it_begins_anew_without_the_model_or_the_backup(lost, tmp_path):
    run(tmp_path, (0.1, 2.0, 3.0), STEPS + 1)
    for path in tmp_path.glob(lost):
        if not path.name.startswith("best-"):
            path.unlink()
    weights = run(tmp_path, PEAK_FIRST)
    tools.assert_same(best_of(tmp_path), weights[min(weights)])
