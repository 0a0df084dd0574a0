"""Has Keras's `BackupAndRestore` and `ModelCheckpoint` work on many ranks."""

from __future__ import annotations

import os
import uuid
import weakref
from collections.abc import Iterator
from pathlib import Path

import horovod.tensorflow as raw
import keras
from keras.callbacks import BackupAndRestore, CallbackList, ModelCheckpoint

from tf_mixed.autocasting import api, arguments
from tf_mixed.compat import keras_layers, keras_models, keras_optimizers
from tf_mixed.horovod.team import Team

LOADED = weakref.WeakSet[keras.Model]()  # by `hvd.load_model`


def agree_on_autocast(model: keras.Model, team: Team) -> None:
    """A model from a file that says nothing of `autocast` follows the ranks that built theirs."""
    own = arguments.of_all(model)
    each = team.gather((own, model in LOADED and not own), "autocast")
    decided = [(rank, theirs) for rank, (theirs, follows) in each.items() if not follows]
    if not decided:
        return
    arguments.require_alike(decided)
    if model in LOADED and not own and (wanted := decided[0][1]):
        api.repeat(dict(zip(arguments.layers_of(model), wanted, strict=False)))
        model.make_train_function()
    arguments.keep_all(model, team.gather(arguments.kept_in(model), "kept").values())


def follow(model: keras.Model, team: Team, root: int | None) -> None:
    """Takes over the epoch that the broadcast's root has restored, and its learning rates.

    A schedule's callback reads the rate before the broadcast, to correct the momentum after it.
    Without a root in this team, the epoch is the first rank's.
    """
    members = list(filter(has_settable_rate, keras_optimizers.members_in(model)))
    own = (keras_models.restored_epoch(model), [float(member.learning_rate) for member in members])
    starts = team.gather(own, "start")
    epoch, rates = starts[root] if root in starts else (starts[team.ranks[0]][0], [])
    restored = [rank for rank, (theirs, _) in starts.items() if theirs]
    if root in starts and restored and not epoch:
        raise ValueError(
            f"Rank {restored[0]} has restored a backup, but the broadcast would replace its "
            f"weights by those of rank {root}, which has none. Give every rank "
            f"`BroadcastGlobalVariablesCallback(root_rank={restored[0]})`, or give that backup "
            f"to rank {root}."
        )
    if epoch:
        keras_models.set_restored_epoch(model, epoch)
    for member, rate in zip(members, rates, strict=False):
        if float(member.learning_rate) != rate:
            member.learning_rate = rate


def follow_draws(model: keras.Model, team: Team, root: int) -> None:
    """Each rank keeps its seeds, and goes on with them from where the root is."""
    layers = keras_layers.all_layers(model)
    of_root = team.gather(list(map(keras_layers.draws, layers)), "draws").get(root, ())
    for layer, counts in zip(layers, of_root, strict=False):
        keras_layers.set_draws(layer, counts)


def leave_one_writer(callbacks: CallbackList, team: Team, has_local_variables: bool) -> None:
    """Where several ranks would write one file, only the first keeps its callback.

    Call it when all callbacks have begun, and so have restored what they can.
    """
    found = list(_writers(callbacks))
    paths = team.gather([path for *_, path in found], "written_paths")
    everyone = [path for theirs in paths.values() for path in set(theirs)]
    for path in sorted({path for path in everyone if everyone.count(path) > 1}):
        is_taken = _is_shared_with_earlier_rank(path, [r for r in paths if path in paths[r]], team)
        if any(team.gather(is_taken and has_local_variables, "loses_local").values()):
            raise ValueError(
                f"Several ranks would save to {path}, and each has local variables. Give every "
                "rank a path of its own, with `hvd.rank()` in it."
            )
        for holder, callback, own in found:
            if is_taken and own == path:
                holder.callbacks.remove(callback)


def _writers(holder: CallbackList) -> Iterator[tuple[CallbackList, keras.callbacks.Callback, str]]:
    for callback in holder.callbacks:
        if isinstance(callback, CallbackList):
            yield from _writers(callback)
        elif isinstance(callback, BackupAndRestore):
            yield holder, callback, _absolute(callback.backup_dir)
        elif type(callback) is ModelCheckpoint:  # a subclass may know of ranks
            yield holder, callback, _absolute(callback.filepath)


def _absolute(path: str | os.PathLike[str]) -> str:
    return str(path) if "://" in str(path) else os.path.realpath(path)


def _is_shared_with_earlier_rank(path: str, ranks: list[int], team: Team) -> bool:
    """One path may be another disk on each node. So each rank leaves a mark for the others."""
    if "://" in path:
        return raw.rank() in ranks[1:]
    folder = next(filter(Path.is_dir, (Path(path), *Path(path).parents)))
    mark = folder / f".tf_mixed-{uuid.uuid4().hex}"
    try:
        if raw.rank() in ranks:
            mark.touch()
        marks = team.gather(mark, "marks")
        is_shared = raw.rank() in ranks and any(marks[r].exists() for r in ranks if r < raw.rank())
        team.gather(None, "marks_seen")
    finally:
        mark.unlink(missing_ok=True)
    return is_shared


def has_settable_rate(optimizer: keras.Optimizer) -> bool:
    """False if a schedule or a function gives its learning rate."""
    return not any(map(callable, keras_optimizers.rate_sources(optimizer)))
