"""A contractive autoencoder on Fashion-MNIST, in float32 and under `autocast`.

Its loss holds the Jacobian of the code with respect to the picture, so training needs second
derivatives through vectorized products.

python -m benchmarks.quality.contractive [--seeds N] [--epochs N]
"""

from __future__ import annotations

import argparse
from typing import Any

import keras
import tensorflow as tf
from keras import layers

import tf_mixed
from benchmarks.common import timing
from benchmarks.quality import training
from tf_mixed.cli.demo import images

PIXELS = 28 * 28


class Autoencoder(keras.Model):
    def __init__(self, penalty: float) -> None:
        super().__init__()
        self.penalty = penalty
        self.encoder = keras.Sequential([layers.Dense(64, "tanh"), layers.Dense(16, "sigmoid")])
        self.decoder = keras.Sequential([layers.Dense(64, "relu"), layers.Dense(PIXELS, "sigmoid")])

    def code_and_slope(self, x: Any) -> tuple[tf.Tensor, tf.Tensor]:
        """The slope is the squared norm of each picture's Jacobian, on average."""
        with tf.GradientTape() as tape:
            tape.watch(x)
            code = self.encoder(x)
        return code, tf.reduce_mean(tf.reduce_sum(tape.batch_jacobian(code, x) ** 2, (1, 2)))

    def call(self, x: Any) -> tf.Tensor:
        code, slope = self.code_and_slope(x)
        self.add_loss(self.penalty * slope)
        return self.decoder(code)


def trained(data: Any, penalty: float, is_cast: bool, seed: int, epochs: int) -> list[float]:
    """The squared error and the slope on the test pictures, both measured in float32."""
    x, x_test = (pictures.reshape(-1, PIXELS) for pictures in (data.x_train, data.x_test))
    keras.utils.set_random_seed(seed)
    model = Autoencoder(penalty)
    model(tf.constant(x[:1]))
    tf_mixed.autocast(model, dtype="float16" if is_cast else "float32")
    # On a CPU, XLA is far slower at this Jacobian, in float32 too.
    model.compile(keras.optimizers.Adam(3e-3), "mse", jit_compile=False)
    model.fit(x, x, batch_size=100, epochs=epochs, verbose=0)
    code, slope = tf_mixed.autocast(model, dtype="float32").code_and_slope(tf.constant(x_test))
    return [float(tf.reduce_mean((model.decoder(code) - x_test) ** 2)), float(slope)]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--epochs", type=int, default=1)
    options, data, rows = parser.parse_args(), images.fashion_mnist(training.FOLDER), []
    methods = {"no penalty": (0, False), "float32": (0.01, False), "autocast": (0.01, True)}
    for name, how in methods.items():
        runs = [trained(data, *how, seed, options.epochs) for seed in range(options.seeds)]
        rows.append([name, *(", ".join(f"{run[i]:.4f}" for run in runs) for i in (0, 1))])
    timing.table(["method", "squared error by seed", "squared Jacobian by seed"], rows)
