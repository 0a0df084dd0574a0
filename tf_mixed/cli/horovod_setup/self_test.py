"""One rank of the test that ends an installation."""

from __future__ import annotations

import keras
import numpy as np
import tensorflow as tf

import tf_mixed


def main() -> None:
    import tf_mixed.horovod as hvd

    hvd.init()
    if len(tf.config.list_physical_devices("GPU")) >= hvd.size():
        hvd.pin_gpu()
    else:  # NCCL refuses two ranks on one GPU
        tf.config.set_visible_devices([], "GPU")
    keras.utils.set_random_seed(hvd.rank())
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1, dtype="mixed_float16")])
    optimizer = tf_mixed.AdaptiveLossScaleOptimizer(keras.optimizers.SGD())
    model.compile(hvd.DistributedOptimizer(optimizer), loss="mse", jit_compile=True)
    x = np.random.default_rng(hvd.rank()).normal(size=(8, 4))
    model.fit(
        x, x[:, :1], 4, verbose=0, callbacks=[hvd.callbacks.BroadcastGlobalVariablesCallback(0)]
    )
    first, second = hvd.allgather(model.get_weights()[0][None]).numpy()
    if int(optimizer.iterations.numpy()) != 2 or not np.array_equal(first, second):
        raise RuntimeError("The two ranks did not train to the same weights.")


if __name__ == "__main__":
    main()
