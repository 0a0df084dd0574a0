import keras
import numpy as np
import pytest
from keras import layers

import tf_mixed
from benchmarks.quality import trial
from benchmarks.zoo import tasks
from tf_mixed.cli.demo import images


@pytest.mark.parametrize(
    ("ours", "exact", "expected"),
    [
        ([0, 4], [3, 4], (0.25, 0.6)),
        ([0, 0], [0, 0], (0, 0)),
        ([0, 1], [0, 0], (0, np.inf)),
        ([np.nan, 0], [0, 0], (np.nan, np.nan)),
        ([0, 0], [np.nan, 1], (np.nan, np.nan)),
    ],
)
def test_the_figures_hide_no_bad_gradient(ours, exact, expected):
    figures = trial.flushed_and_error(*([np.ones(2), np.array(g)] for g in (ours, exact)))
    assert figures == pytest.approx(expected, nan_ok=True)


def test_nan_logits_count_as_wrong():
    model = keras.Sequential([keras.Input((8, 8)), layers.Flatten(), layers.Rescaling(np.nan)])
    assert tasks.accuracy_on(images.digits())(model) == 0


@pytest.mark.full
def test_runs_that_share_a_model_equal_runs_that_do_not():
    task = tasks.two_heads(images.digits())
    method = trial.Method("ours", "mixed_float16", tf_mixed.AdaptiveLossScaleOptimizer)
    first, second, again = (result[:4] for result in trial.runs(task, method, 20, [0, 1, 0]))
    assert first == again != second and np.isfinite([first, second]).all()
