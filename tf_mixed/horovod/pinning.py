"""Gives each rank a GPU of its own."""

from __future__ import annotations

import collections
import socket
from collections.abc import Sequence

import horovod.tensorflow as raw
import tensorflow as tf

from tf_mixed import devices
from tf_mixed.errors import UserError
from tf_mixed.horovod.team import is_elastic

Choice = tuple[str, str | None]  # a rank's host, and the UUID of its GPU


def pin_gpu() -> tf.config.PhysicalDevice | None:
    """Hides all GPUs but this rank's, lets its memory grow as needed, and returns it.

    Every rank calls it, after `init` and before TensorFlow first runs an op. If no rank has a GPU,
    it returns None. If two would share one, or only some have one, it raises on every rank.
    """
    gpus = tf.config.list_physical_devices("GPU")
    # A scheduler may show a rank only its own. If there are too few, the check below says so.
    gpu = gpus[raw.local_rank() % len(gpus)] if gpus else None
    if gpu is not None:
        try:
            tf.config.set_visible_devices(gpu, "GPU")
            tf.config.experimental.set_memory_growth(gpu, True)  # NCCL needs some too
        except RuntimeError as error:
            raise UserError(
                "TensorFlow has taken its GPUs already. Call `hvd.pin_gpu()` right after "
                "`hvd.init()`, before any tensor or model is made."
            ) from error
    if is_elastic():  # a rank that joins later calls this alone, but sees all of its host's GPUs
        uuids = [devices.uuid_of(gpus[i % len(gpus)]) for i in range(raw.local_size()) if gpus]
        check([(socket.gethostname(), uuid) for uuid in uuids])
        return gpu
    # Gather on the CPU: NCCL would fail on a shared GPU before the check could explain it.
    with tf.device("CPU:0"):
        check(raw.allgather_object((socket.gethostname(), gpu and devices.uuid_of(gpu))))
    return gpu


def check(choices: Sequence[Choice]) -> None:
    """Raises unless each rank has its own GPU, or none has any."""
    ranks = collections.defaultdict(list)
    for rank, choice in enumerate(choices):
        ranks[choice].append(rank)
    if all(uuid is None for _, uuid in ranks):
        return
    for (host, uuid), sharing in ranks.items():
        if uuid is None:
            raise UserError(
                f"Rank {sharing[0]}, on {host}, sees no GPU, and other ranks do. Ask for a GPU for "
                "each rank, and run `tf-mixed doctor` on that machine."
            )
        if len(sharing) > 1:
            here = [theirs for their_host, theirs in choices if their_host == host]
            raise UserError(
                f"Ranks {sharing} would share a GPU: {host} runs {len(here)} ranks on "
                f"{len(set(here))}. Start one rank per GPU, or hide the GPUs with "
                "CUDA_VISIBLE_DEVICES= to train on the CPU."
            )
