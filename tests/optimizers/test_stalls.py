"""A `fit` that updates nothing says so, even without the guard."""

import keras
import numpy as np
import pytest
from keras import layers, ops

import tf_mixed
from benchmarks.zoo import models
from tests.helpers import tools

X = models.normal(24, 3)
Y = np.where(np.arange(2) == 0, np.nan, X[:, :2]).astype("float32")


def masked_after(target, prediction):
    return ops.where(ops.isnan(target), 0.0, (target - prediction) ** 2)


def masked_before(target, prediction):
    return ops.where(ops.isnan(target), 0.0, (ops.nan_to_num(target) - prediction) ** 2)


def fit(wrap, loss, **how):
    model = keras.Sequential([keras.Input((3,)), layers.Dense(2)])
    model.compile(wrap(keras.optimizers.SGD()), loss)
    return model.fit(X, Y, verbose=0, **how).history["loss"]


@pytest.mark.parametrize(
    ("wrap", "size", "skips"),
    [(tools.Adaptive, 1, 24), (tools.Fixed, 2, 24), (tools.Dynamic, 24, 3)],
)
def test_masked_targets_with_a_finite_loss(wrap, size, skips):
    with pytest.warns(UserWarning, match=f"{skips} steps.*NaN before the arithmetic") as said:
        assert np.isfinite(fit(wrap, masked_after, batch_size=size, epochs=3)).all()
    (text,) = tools.user_warnings(said)
    assert ("settles" in text) == (skips == 3)


def test_the_advice_holds_and_is_given_only_for_a_finite_loss():
    first, *_, last = fit(tools.Dynamic, masked_before, epochs=3)
    assert last < first
    with pytest.warns(UserWarning, match="1 step was.*settles. The callback"):
        fit(tools.Dynamic, "mse")


def test_the_guard_gives_that_advice_too():
    with pytest.warns(UserWarning, match="targets hold NaN.*NaN before the arithmetic") as said:
        fit(tools.Dynamic, masked_after, batch_size=1, callbacks=[tf_mixed.OverflowGuard()])
    assert len(tools.user_warnings(said)) == 1
