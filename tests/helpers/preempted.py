"""Small runs that are killed and resumed, for one rank or several."""

import contextlib

import keras
import numpy as np
from keras import layers

import tf_mixed

WEIGHTS = ("float32", "lora", "float16", "float16 lora", "int8 lora", "int4 lora")
OPTIMIZERS = {
    "sgd": lambda: keras.optimizers.SGD(0.05),
    "adam": lambda: keras.optimizers.Adam(0.01),
    "accumulation": lambda: keras.optimizers.Adam(0.01, gradient_accumulation_steps=2),
    "average": lambda: keras.optimizers.SGD(0.05, use_ema=True, ema_momentum=0.8),
}
EPOCHS, STEPS = 3, 3


class KilledError(Exception):
    pass


def data(rank=0):
    x = np.random.default_rng(rank).normal(size=(8 * STEPS, 16)).astype("float32")
    return x, np.tanh(x[:, :4] + x[:, 4:8])


def built(weights, seed=0, cast=tf_mixed.autocast):
    """The seed sets only the weights, so a resumed run can begin with others."""
    keras.utils.set_random_seed(seed)
    dtype = "float16" if "float16" in weights else "float32"
    base, head = layers.Dense(16, "tanh", dtype=dtype), layers.Dense(4, dtype=dtype)
    dropout = layers.Dropout(0.1, seed=1, dtype=dtype)
    model = cast(keras.Sequential([keras.Input((16,)), base, dropout, head]))
    if "int" in weights:
        base.quantize(weights.split()[0])
    if "lora" in weights:
        base.enable_lora(2)
    return model


def fit(model, *callbacks, killed_at=None, rank=0, **how):
    """`killed_at` counts steps."""

    def kill(*_, **__):
        if killed_at == next(steps):
            raise KilledError

    steps, how = iter(range(1000)), {"epochs": EPOCHS, "shuffle": False, "verbose": 0, **how}
    killer = keras.callbacks.LambdaCallback(on_train_batch_begin=kill)
    with contextlib.suppress(KilledError):
        model.fit(*data(rank), 8, callbacks=[*callbacks, killer], **how)
    return model


def drawn(seed):
    """A kind of weights, an optimizer, and a step after the first backup."""
    random = np.random.default_rng(seed)
    optimizer = list(OPTIMIZERS)[(seed + seed // len(WEIGHTS)) % len(OPTIMIZERS)]
    return WEIGHTS[seed % len(WEIGHTS)], optimizer, int(random.integers(STEPS, STEPS * EPOCHS))
