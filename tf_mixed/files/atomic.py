"""Saves a model under another name first, so that a kill or a full disk spares the earlier file."""

from __future__ import annotations

import contextlib
import functools
import os
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import keras

from tf_mixed import scopes, world
from tf_mixed.compat import keras_models, patches
from tf_mixed.files import extras


def install() -> None:
    for target in patches.SAVES:
        patches.install(target, _saving_whole)
    patches.install(patches.BACKUP_SAVE, _backing_up)
    patches.install(patches.BACKUP_LOAD, _restoring)


@contextlib.contextmanager
def draft_of(path: Any) -> Iterator[Any]:
    """A path to write to. Its file takes the place of `path`'s once it is whole."""
    if "://" in str(path):  # such a store replaces an object at once
        yield path
        return
    final, team = Path(os.path.realpath(path)), world.team()
    # The next save replaces what a kill has left.
    draft = final.with_name(f".partial-{team.rank if team else 0}-{Path(path).name[-200:]}")
    draft.unlink(missing_ok=True)
    try:
        if final.exists():  # a private file stays private, and a protected one is an error
            draft.touch(0o600)
            shutil.copymode(final, draft)
        yield str(draft)
        with draft.open("rb") as written:
            os.fsync(written.fileno())
        draft.replace(final)
    finally:
        draft.unlink(missing_ok=True)


def _saving_whole(save: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(save)
    def save_whole(model: Any, filepath: Any, *args: Any, **kwargs: Any) -> Any:
        # Shards name each other, and a folder or a stream cannot be replaced.
        is_sharded = save.__name__ == "save_weights_only" and any(args[:1])
        is_file = str(filepath).endswith((".keras", ".h5", ".hdf5")) and not is_sharded
        if not (is_file and extras.is_ours(model)):
            return save(model, filepath, *args, **kwargs)
        with draft_of(filepath) as draft:
            return save(model, draft, *args, **kwargs)

    return save_whole


def _backing_up(save: Callable[[Any], None]) -> Callable[[Any], None]:
    """A backup is two files, and a kill may fall between them. So its weights know their epoch."""

    def back_up(callback: keras.callbacks.BackupAndRestore) -> None:
        own, record = vars(callback), vars(callback)["_training_metadata_path"]
        if not extras.is_ours(callback.model):
            return save(callback)
        with (
            draft_of(record) as draft,
            scopes.patched(callback, "_training_metadata_path", draft),
            scopes.assigned(extras.BACKUP, {"epoch": own["_current_epoch"]}),
        ):
            if draft != record and Path(record).exists():  # `double_checkpoint` copies it on
                shutil.copyfile(record, draft)
            return save(callback)

    return back_up


def _restoring(load: Callable[[Any], None]) -> Callable[[Any], None]:
    def restore(callback: keras.callbacks.BackupAndRestore) -> None:
        with scopes.assigned(extras.BACKUP, found := dict[str, int]()):
            load(callback)
        if found:  # Keras would also take a backup within this epoch for one of the first
            keras_models.set_restored_epoch(callback.model, found["epoch"])
            callback._current_epoch = found["epoch"]  # noqa: SLF001

    return restore
