"""A custom loop under a strategy. Run as a program, it is one of two workers."""

import json
import os
import sys

import keras
import numpy as np
import tensorflow as tf

from benchmarks.zoo import models
from tests.helpers import tools

STEPS = 5


def train(strategy, wrapper, **inner_settings):
    """Returns each local replica's state. In step 2, only the last example is bad."""
    with strategy.scope():
        model, x, y, _ = tools.build(lambda: models.deep_sigmoid(2))
        model.set_weights(start := [models.normal(*w.shape) / 2 for w in model.weights])
        inner = keras.optimizers.SGD(0.5, momentum=0.5, global_clipnorm=0.2, **inner_settings)
        optimizer = wrapper(inner, 1024.0, 2)

    def replica(x, y):
        with tf.GradientTape() as tape:
            logits = tf.cast(model(x), tf.float32)
            loss = tf.reduce_sum(tf.nn.sparse_softmax_cross_entropy_with_logits(y, logits)) / 32
            loss = optimizer.scale_loss(loss)
        optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)

    def shard(array):
        parts = np.split(array, strategy.num_replicas_in_sync)
        return strategy.experimental_distribute_values_from_function(
            lambda context: tf.constant(parts[context.replica_id_in_sync_group])
        )

    step = tf.function(lambda x, y: strategy.run(replica, (x, y)))
    for number in range(STEPS):
        batch = x.copy()
        batch[-1] *= np.nan if number == 2 else 1
        step(shard(batch), shard(y))
    assert optimizer.skipped_steps.numpy() == 1
    # Runs are compared to 1e-3, which says nothing about weights that move by less.
    assert tools.worst_error(model.get_weights()[-1:], start[-1:]) > 0.01
    variables = [*model.weights, optimizer.dynamic_scale, *optimizer.variables]
    copies = [strategy.experimental_local_results(v.value) for v in variables]
    return [[copy.numpy() for copy in replica] for replica in zip(*copies, strict=True)]


def main(index, addresses, folder):
    cluster = {"cluster": {"worker": addresses}, "task": {"type": "worker", "index": index}}
    os.environ["TF_CONFIG"] = json.dumps(cluster)
    strategy = tf.distribute.MultiWorkerMirroredStrategy()
    for name, wrapper in tools.WRAPPERS.items():
        np.savez(f"{folder}/{name}_{index}.npz", *train(strategy, wrapper)[0])
    with strategy.scope():
        model, x, y, settings = tools.build(models.mlp, "float32")
        model.compile(keras.optimizers.SGD(), **settings)
    try:
        model.fit(tf.data.Dataset.from_tensor_slices((x, y)).batch(8), verbose=0)
    except ValueError as error:
        print("Keras cannot fit:", error)


if __name__ == "__main__":
    main(int(sys.argv[3]), sys.argv[2].split(","), sys.argv[1])
