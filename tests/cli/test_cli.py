import json
import re
import sys
import zipfile
from pathlib import Path

import keras
import numpy as np
import pytest
from keras import layers

import tf_mixed
from benchmarks.zoo import models
from tests.helpers import tools
from tf_mixed import cli
from tf_mixed.cli import npz
from tf_mixed.errors import UserError

X, Y = np.abs(models.normal(8, 8) * 9).round(), models.labels(8)


@pytest.fixture
def files(tmp_path):
    model, _, _, settings = tools.build(lambda: models.deep_sigmoid(1), "float32")
    model.compile("adam", **settings)
    model.save(tmp_path / "model.keras")
    np.savez(tmp_path / "batch.npz", x=X, y=Y)
    return tmp_path / "model.keras", tmp_path / "batch.npz"


def diagnose(*arguments):
    return cli.main(["diagnose", *map(str, arguments)])


def test_diagnose_prints_and_writes(files, tmp_path, capsys):
    assert diagnose(*files, "--json", tmp_path / "a.json", "--plot", tmp_path / "a.png") == 0
    assert "One scale is enough" in capsys.readouterr().out and (tmp_path / "a.png").exists()
    np.savez_compressed(files[1], X.astype("uint8"), Y.astype("uint8"))
    assert diagnose(*files, "--json") == 0
    assert json.loads(capsys.readouterr().out) == json.loads((tmp_path / "a.json").read_text())


@pytest.mark.parametrize("flag", ["--json", "--plot"])
def test_no_output_may_overwrite_an_input(files, flag, tmp_path, capsys):
    before = [path.read_bytes() for path in files]
    (link := tmp_path / "link.png").symlink_to(files[0])
    for target in (files[0], f"{tmp_path}/./{files[1].name}", link):
        assert diagnose(*files, flag, target) == 1
        assert f"`{flag}` would overwrite" in capsys.readouterr().err
    assert [path.read_bytes() for path in files] == before


@pytest.mark.parametrize(
    "arrays",
    [
        {"x_train": X, "y_train": Y, "x_test": X[:1], "y_test": Y[:1]},
        {"X": X.astype(">f8"), "Y": Y},
        {"arr_0": np.asfortranarray(X), "arr_1": Y},
        {"labels": Y, "images": X},
        {"x": X, "target": Y},
    ],
)
def test_batches_as_people_save_them(files, arrays):
    np.savez(files[1], **arrays)
    tools.assert_same(npz.read(files[1], keras.saving.load_model(files[0], compile=False)), (X, Y))


class Unknown(layers.Layer):
    def call(self, x):
        return x


def save_with(layer):
    return lambda model, _: keras.Sequential([keras.Input((8,)), layer()]).save(model)


def with_member(content):
    def spoil(_, batch):
        np.savez(batch, y=Y)
        with zipfile.ZipFile(batch, "a") as archive:
            archive.writestr("x.npy", content)

    return spoil


def header(text):
    return b"\x93NUMPY\x01\x00" + len(text).to_bytes(2, "little") + text.encode()


def spoil_directory(_, batch):
    batch.write_bytes(batch.read_bytes().replace(b"PK\x01\x02", b"PK\x01\x00"))


HUGE = "{'descr': '<f4', 'fortran_order': False, 'shape': (1562500000, 8)}"


def truncate(path):
    path.write_bytes(path.read_bytes()[:300])


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (
            lambda _, batch: np.savez(batch, x=X[:, :5], y=Y),
            "shape (8,), and the data's have shape (5,)",
        ),
        (lambda _, batch: np.savez(batch, x=X, y=X), "does not fit the model or its loss"),
        (lambda _, batch: np.savez(batch, x=X, y=Y + 9), "label value"),
        (lambda _, batch: np.savez(batch, x=X), "needs targets"),
        (lambda _, batch: np.savez(batch, a=X, b=Y), "none is named as an input"),
        (lambda _, batch: np.savez(batch, X, Y, X, Y), "4 unnamed arrays"),
        (lambda _, batch: np.savez(batch, x=np.array([{}]), y=Y), "holds Python objects"),
        (lambda _, batch: truncate(batch), "batch.npz is truncated"),
        (spoil_directory, "The directory of"),
        (with_member("1,2,3"), "is no array"),
        (with_member(header("{'descr': ((")), "is damaged"),
        (with_member(header(HUGE)), "claims 50,000,000,000 bytes, and it holds 0"),
        (lambda _, batch: batch.unlink(), "No such file"),
        (lambda model, _: truncate(model), "model.keras is truncated"),
        (save_with(Unknown), "custom code 'Unknown'"),
        (save_with(lambda: layers.Lambda(lambda x: x)), "safe mode"),
    ],
)
def test_bad_files_get_one_line(files, spoil, message, capsys):
    spoil(*files)
    assert diagnose(*files) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line and len(line) < 700


def test_no_changed_byte_of_a_batch_gives_a_traceback_or_other_numbers(files):
    model, path = keras.saving.load_model(files[0], compile=False), files[1]
    np.savez_compressed(path, x=X, y=Y)
    whole, refused = path.read_bytes(), 0
    for index in range(len(whole)):
        path.write_bytes(whole[:index] + bytes([whole[index] ^ 0x4C]) + whole[index + 1 :])
        try:
            x, y = npz.read(path, model)
        except UserError:
            refused += 1
        else:  # a damaged directory can hide the targets, which is then said by `diagnose`
            tools.assert_same([x, Y if y is None else y], [X, Y])
    assert refused > len(whole) / 2


@pytest.mark.parametrize("arguments", [["--help"], ["demo", "--help"], ["--version"]])
def test_help_comes_without_tensorflow(arguments):
    command = [Path(sys.executable).with_name("tf-mixed"), *arguments]
    result = tools.run(command, PYTHONPROFILEIMPORTTIME="1")
    assert result.returncode == 0 and re.match(f"usage|{tf_mixed.__version__}", result.stdout)
    imported = {line.split("|")[-1].strip() for line in result.stderr.splitlines()}
    assert "argparse" in imported and not imported & {"keras", "tensorflow"}
