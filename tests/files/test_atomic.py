"""A save that fails leaves what was saved before."""

import contextlib
import functools
import resource
import signal

import pytest
from keras.callbacks import BackupAndRestore

from tests.helpers import preempted, tools
from tests.helpers.preempted import built, fit


@contextlib.contextmanager
def full_disk():
    """No file may grow past 2 KB."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2048, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


def save(model, path):
    (model.save_weights if "weights" in path.name else model.save)(path)


def test_a_full_disk(tmp_path):
    save(first := built("float32"), path := tmp_path / "model.keras")
    model = built("float32", 1)
    with pytest.raises(OSError, match="too large"), full_disk():
        save(model, path)
    model.load_weights(path)
    tools.assert_same(model.get_weights(), first.get_weights())
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("name", ["model.keras", "model.weights.h5"])
def test_a_stop_among_the_layers_and_a_link(name, tmp_path):
    (link := tmp_path / name).symlink_to(tmp_path / "elsewhere")
    save(first := built("float32"), link)
    model = built("float32", 1)
    interrupt = functools.partial(signal.default_int_handler, signal.SIGINT)
    vars(model.layers[-1])["save_own_variables"] = interrupt
    with pytest.raises(KeyboardInterrupt):
        save(model, link)
    model.load_weights(link)
    tools.assert_same(model.get_weights(), first.get_weights())
    assert link.is_symlink()


def test_a_private_file_stays_private(tmp_path):
    save(model := built("float32"), path := tmp_path / "model.weights.h5")
    path.chmod(0o640)
    save(model, path)
    assert path.stat().st_mode & 0o777 == 0o640


@pytest.mark.slow
def test_a_kill_between_a_backup_s_two_files(tmp_path):
    def run(*callbacks, **how):
        (model := built("float32")).compile("sgd", "mse")
        return fit(model, *callbacks, **how)

    run(BackupAndRestore(tmp_path, double_checkpoint=True), killed_at=2 * preempted.STEPS)
    (tmp_path / "training_metadata.json.bkp").replace(tmp_path / "training_metadata.json")
    tools.assert_same(run(BackupAndRestore(tmp_path)).get_weights(), run().get_weights())
