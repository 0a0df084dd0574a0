"""What the tests of the check share."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import tf_mixed
from benchmarks.zoo.models import normal
from tests.helpers import tools
from tf_mixed.autocasting import marking
from tf_mixed.compat import patches

MOVED, GAVE_UP = "in float32 from now on, and the error", "could not compare"
YEARS = normal(32, 8) + 2000
TARGETS = YEARS.mean(axis=1, keepdims=True) - 2000


def kept(model):
    return sorted({product.layer.name for product in marking.kept_products(model)})


def warned(function, *arguments, **keywords):
    """The one warning that it gives."""
    with pytest.warns(UserWarning, match="autocast") as caught:
        function(*arguments, **keywords)
    messages = [str(w.message) for w in caught if w.category is UserWarning]
    assert len(messages) == 1, messages
    return messages[0]


def patchable():
    """Whatever stands in the places that the package may patch for all threads."""
    shared = [patch for patch in patches.TABLE if patch.scope is not patches.Scope.INSTANCE]
    targets = [target for patch in shared for target in patch.targets.split()]
    return [getattr(*place) for target in targets for place in patches.places_of(target)]


def years(kind=keras.Sequential):
    """The manual's model, with statistics that fit `YEARS`, so that inference is delicate too."""
    first, norm = layers.Dense(16, name="culprit"), layers.BatchNormalization()
    model = kind([keras.Input((8,)), first, norm, layers.Dense(1)])
    hidden = first(YEARS).numpy()
    norm.moving_mean.assign(hidden.mean(0))
    norm.moving_variance.assign(hidden.var(0))
    return model


def with_step(step):
    """A class of sequential models whose `train_step` is `step(model, data, Keras's step)`."""

    class Custom(keras.Sequential):
        def train_step(self, data):
            return step(self, data, super().train_step)

    return Custom


def plain_step(model, x, y, tape=tf.GradientTape):
    with tape() as recording:
        loss = tf.reduce_mean((model(x, training=True) - y) ** 2)
    weights = model.trainable_weights
    model.optimizer.apply_gradients(zip(recording.gradient(loss, weights), weights, strict=True))
    return {"loss": loss}


def update_error(build, x=YEARS, y=TARGETS, loss="mse", **keywords):
    """Of the first step of `fit` under `autocast(**keywords)`, by the worst of the kernels."""

    def gradients(convert):
        model = convert(tools.build(build, "float32"))
        model.compile(recorder := tools.Recorder(), loss, jit_compile=False)
        model.fit(x, y, len(y), shuffle=False, verbose=0)
        return [gradient for gradient in recorder.gradients() if np.ndim(gradient) > 1]

    exact = gradients(lambda model: model)
    return tools.worst_error(gradients(lambda model: tf_mixed.autocast(model, **keywords)), exact)
