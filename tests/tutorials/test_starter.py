"""The starter, copied and edited as a reader would. `scripts.py` runs it on two ranks."""

import json
import runpy
import shutil
import sys

import keras
import numpy as np
import pytest
from PIL import Image

from tests.helpers import tools
from tests.helpers.tutorials import samples

SOURCE = (tools.ROOT / "tutorials/starter.py").read_text(encoding="utf-8")
SUBCLASS = """
    class Own(keras.Model):
        def __init__(self, classes):
            super().__init__()
            self.head = keras.layers.Dense(classes)

        def call(self, images):
            return self.head(keras.ops.mean(images / 255, (1, 2)))

    return Own(classes)
    body = """


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Runs a copy of the script, and returns its exit status or message."""
    samples.image_folders(tmp_path / "data")

    def run(*flags, source=SOURCE):
        (script := tmp_path / "train.py").write_text(source, encoding="utf-8")
        monkeypatch.setattr(sys, "argv", ["train.py", "data", "--output=run", *flags])
        monkeypatch.chdir(tmp_path)
        with pytest.raises(SystemExit) as end:
            runpy.run_path(str(script))
        return end.value.code

    return run


@pytest.mark.slow
@pytest.mark.parametrize(
    ("source", "name"),
    [(SOURCE, "model.keras"), (SOURCE.replace("\n    body = ", SUBCLASS), "model.weights.h5")],
    ids=["sequential", "subclass"],
)
def test_it_resumes_and_refuses_another_model_or_other_data(start, tmp_path, capsys, source, name):
    def saved():
        return {path.name: path.read_bytes() for path in (tmp_path / "run").iterdir()}

    (tmp_path / "data/red/._0.png").write_text("left by macOS")
    (tmp_path / "data/red/Thumbs.db").write_text("left by Windows")
    samples.save(Image.new("L", (9, 9)), tmp_path / "data/red /a.JPG")
    assert start("--epochs=2", source=source) == 0 and set(saved()) == {name, "run.json"}
    assert json.loads(saved()["run.json"])["classes"] == ["blue", "red"]
    capsys.readouterr()
    assert start("--epochs=3", source=source) == 0
    assert "Epoch 3/3" in (output := capsys.readouterr().out) and "Epoch 2/3" not in output

    before = saved()
    assert start("--epochs=3", source=source) == 0
    assert "3 epochs are done" in capsys.readouterr().out
    assert "another script" in start(source=source.replace("*head]", "*head, keras.layers.ReLU()]"))
    shutil.copy(tmp_path / "data/blue/1.png", tmp_path / "data/red/1.png")
    assert "another script, data" in start(source=source)
    assert saved() == before


def test_all_bad_files_are_named_at_once(start, tmp_path):
    (cut := tmp_path / "data/red/0.png").write_bytes(cut.read_bytes()[:60])
    (tmp_path / "data/blue/0.png").write_bytes(b"")
    Image.new("F", (9, 9)).save(tmp_path / "data/red/floats.tif")
    Image.new("RGB", (9, 9)).save(tmp_path / "data/red/notes.pdf")
    *lines, advice = start().splitlines()
    assert [line.split()[0] for line in lines] == [
        "data/blue/0.png",
        "data/red/0.png",
        "data/red/floats.tif",
    ]
    assert "Replace or remove" in advice and not (tmp_path / "run").exists()
    shutil.rmtree(tmp_path / "data/red")
    assert "in folders such as" in start()


@pytest.mark.parametrize(("name", "dtype"), [("a.png", "<u2"), ("a.tif", "<u2"), ("a.tif", ">u2")])
def test_16_bit_images_keep_their_digits(tmp_path, name, dtype):
    exec(SOURCE.partition("\nparser = ")[0], functions := {})
    values = np.random.default_rng(0).integers(0, 4096, (64, 64))
    Image.fromarray(values.astype(dtype)).save(tmp_path / name)
    tools.assert_close(functions["pixels"](tmp_path / name)[..., 1] * 257, values, atol=0.01)


@pytest.mark.slow
def test_a_run_of_format_2_resumes(start, tmp_path, capsys):
    shutil.rmtree(tmp_path / "data")
    shutil.unpack_archive(tools.ROOT / "tests/data/starter_2.zip", tmp_path)
    assert start("--epochs=3") == 0 and "2 epochs are done" in capsys.readouterr().out


@pytest.mark.slow
def test_a_run_of_format_1_on_two_ranks_resumes_on_one(start, tmp_path, capsys):
    shutil.rmtree(tmp_path / "data")
    shutil.unpack_archive(tools.ROOT / "tests/data/starter_1.zip", tmp_path)
    assert start("--epochs=3") == 0 == start("--epochs=4")
    output = capsys.readouterr().out
    assert "2 epochs are done" in output and "3 epochs are done" in output
    optimizer = keras.saving.load_model(tmp_path / "run/model.keras").optimizer
    assert optimizer.iterations.numpy() == 2 * 1 + 2 * 2
    assert float(optimizer.learning_rate) == pytest.approx(1e-3)
