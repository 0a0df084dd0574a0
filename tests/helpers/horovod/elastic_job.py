"""One rank of an elastic job, in which rank 0 dies and another joins: elastic_job.py FOLDER."""

import json
import os
import signal
import sys
import time
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

import tf_mixed.horovod as hvd
from benchmarks.zoo import models
from tests.helpers import tools
from tests.helpers.horovod.common import make

FOLDER, HOST = Path(sys.argv[1]), os.environ["HOROVOD_HOSTNAME"]
STEPS, EPOCHS = 6, 3
X = models.normal(STEPS, 4, 3)
Y = X.sum(-1, keepdims=True) / 4
Y[1, -1] = np.nan


def optimizer():
    return tools.Adaptive(keras.optimizers.SGD(0.1, 0.5), 256.0, 3)


def fit(model, rank, size, **arguments):
    shard = tf.data.Dataset.from_tensor_slices((X[:, rank::size], Y[:, rank::size]))
    model.fit(shard, epochs=EPOCHS, shuffle=False, verbose=0, **arguments)


def upset(batch, logs):
    if (state.epoch, batch, HOST) == (0, 3, "localhost"):
        os.kill(os.getpid(), signal.SIGKILL)  # the other rank is in an allreduce, or soon will be
    if (state.epoch, batch, hvd.size()) == (1, 1, 1):
        (FOLDER / "hosts").write_text("127.0.0.1:1\n127.0.0.2:1\n")
        while state._host_messages.empty():
            time.sleep(0.1)


hvd.init()
hvd.pin_gpu()
model = make("sparse", "float32", seed=len(HOST) + int(HOST.endswith("2")))
first_weights = model.get_weights()
model.compile(hvd.DistributedOptimizer(optimizer()), "mse", jit_compile=True)
state = hvd.elastic.KerasState(model, batch=0, epoch=0, first_weights=first_weights)
starts = []


@hvd.elastic.run
def train(state):
    starts.append(
        [state.epoch, state.batch, hvd.size(), int(model.optimizer.skipped_steps.numpy())]
    )
    callbacks = [
        hvd.elastic.CommitStateCallback(state, batches_per_commit=2),
        hvd.elastic.UpdateBatchStateCallback(state),
        hvd.elastic.UpdateEpochStateCallback(state),
        hvd.callbacks.MetricAverageCallback(),
        keras.callbacks.LambdaCallback(on_train_batch_begin=upset),
    ]
    fit(model, hvd.rank(), hvd.size(), initial_epoch=state.epoch, callbacks=callbacks)
    return "finished"


assert train(state) == "finished"
hvd.assert_in_sync([*model.weights, *model.optimizer.inner_optimizer.variables])
alone = make("sparse", "float32")
alone.set_weights(state.first_weights)
alone.compile(optimizer(), "mse", jit_compile=False)
fit(alone, 0, 1)
for ours, expected in zip(model.get_weights(), alone.get_weights(), strict=True):
    tools.assert_close(ours, expected, atol=1e-5)
for name in ("iterations", "skipped_steps", "dynamic_scale"):
    assert getattr(model.optimizer, name).numpy() == getattr(alone.optimizer, name).numpy()
(FOLDER / f"{HOST}.json").write_text(json.dumps(starts))
hvd.allreduce(0)  # the driver ends the job as soon as one rank has
