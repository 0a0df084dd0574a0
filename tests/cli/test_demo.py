import gzip
import math
import re
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.helpers import tools
from tf_mixed import cli
from tf_mixed.cli.demo import examples, images, verdict
from tf_mixed.cli.demo.training import AUTOCAST, FLOAT32, STOCK, Score


@pytest.mark.full
def test_stock_float16_fails_where_one_line_does_not(monkeypatch):
    monkeypatch.delenv("TF_CPP_MIN_LOG_LEVEL")
    command = [Path(sys.executable).with_name("tf-mixed"), "demo", "--steps", "200"]
    result = tools.run(command, 600, COLUMNS="500", TF_MIXED_PRODUCTS="gpu")
    # On CPUs where TensorFlow uses oneDNN, it says so at any log level.
    logged = [line for line in result.stderr.splitlines() if not re.search("oneDNN|absl::", line)]
    assert (result.returncode, logged) == (0, [])
    rows = [line.split("│")[1:-1] for line in result.stdout.splitlines() if "│" in line]
    table = {(a.strip(), b.strip()): [float(c.strip(" %")) for c in rest] for a, b, *rest in rows}
    right, loss, skipped = table.pop(("attention", "stock float16"))
    assert (right, skipped) == (0, 200) and math.isnan(loss)
    right, loss, skipped = table.pop(("houses", "stock float16"))
    assert right < 30 and math.isfinite(loss) and skipped < 10
    assert len(table) == 8 and all(right > 90 for right, *_ in table.values())
    assert "dense: All tie" in result.stdout
    assert "went wrong on 2 of 3 models. One line mended 2 of them" in result.stdout


@pytest.mark.parametrize(
    ("shares", "finding", "summary"),
    [
        ((0.9, 0.89, 0.95), "All tie", "on 0 of 1 models."),
        ((0.9, 0.5, 0.9), "gives float32's result, 90.0%.", "tf_mixed.autocast(model)"),
        ((0.9, 0.5, 0.8), "falls short, with 80.0%.", "on 1 of 1 models."),
        ((0.9, 0.9, 0.8), "falls short, with 80.0%.", "on 0 of 1 models."),
        ((0.1, 0.0, 0.1), "Run more --steps", "too short."),
    ],
)
def test_the_verdict_follows_the_figures(shares, finding, summary):
    ways, example = (FLOAT32, STOCK, AUTOCAST), examples.houses()
    outcomes = {way: Score(share, 1.0, 0) for way, share in zip(ways, shares, strict=True)}
    text = verdict.of_one(example, outcomes)
    assert finding in text and (example.trap in text) == (shares[1] == 0.5)
    assert verdict.of_all([outcomes]).endswith(summary)


def test_fashion_mnist_unpacked_or_damaged(tmp_path, capsys):
    for part in ("train", "t10k"):
        header = np.array([0x803, 2, 1, 1], ">u4").tobytes()
        (tmp_path / f"{part}-images.idx3-ubyte").write_bytes(header + b"\0\xff")
        labels = np.array([0x801, 2], ">u4").tobytes() + b"\3\4"
        (path := tmp_path / f"{part}-labels-idx1-ubyte.gz").write_bytes(gzip.compress(labels))
    data = images.fashion_mnist(tmp_path)
    assert data.x_test.ravel().tolist() == [0, 1] and data.y_train.tolist() == [3, 4]
    path.write_bytes(path.read_bytes()[:-9])
    assert cli.main(["demo", "--fashion-mnist", str(tmp_path)]) == 1
    assert "t10k-labels-idx1-ubyte.gz is damaged" in capsys.readouterr().err
