"""The Python examples of each page run, in order, as one program."""

import re
import sys

import numpy as np
import pytest

from course.vision import crops
from tests.helpers import marks, tools
from tests.helpers.horovod.launch import launch

_QUICK = ("README.md", "docs/autocast.md", "docs/diagnosis.md")


def examples(page, language="python"):
    text = (tools.ROOT / page).read_text(encoding="utf-8")
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.DOTALL | re.MULTILINE)


def scripts(page):
    """Each begins with an example that imports Keras."""
    marked = ("\0" * ("import keras\n" in block) + block for block in examples(page))
    return "\n".join(marked).split("\0")[1:]


_ALL = ["README.md", *sorted(f"docs/{path.name}" for path in tools.ROOT.glob("docs/*.md"))]
_ON_RANKS = [page for page in _ALL if any("hvd.init(" in script for script in scripts(page))]
_ALONE = [page for page in _ALL if examples(page) and not re.search("horovod|deployment", page)]


def execute(blocks, folder):
    (script := folder / "examples.py").write_text("\n".join(blocks))  # AutoGraph reads the source
    exec(compile(script.read_text(), script, "exec"), names := {"__name__": "__main__"})
    return names


@pytest.mark.parametrize(
    "page",
    [pytest.param(page, marks=() if page in _QUICK else pytest.mark.slow) for page in _ALONE],
)
def test_examples(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TF_MIXED_PRODUCTS", "gpu")  # what a page says must be true on a card
    execute([script for script in scripts(page) if "hvd.init(" not in script], tmp_path)
    if page in _QUICK:  # they show what an example prints
        (shown,) = examples(page, "text")
        assert shown in capsys.readouterr().out


@pytest.mark.slow
def test_deployment_where_tf_mixed_is_missing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    training, *serving = examples("docs/deployment.md")
    execute([training], tmp_path)
    program = "\n".join(["import sys; sys.modules['tf_mixed'] = None", *serving])
    result = tools.run([sys.executable, "-c", program])
    assert result.returncode == 0, result.stderr[-3000:]


def test_the_preprocessing_is_the_tutorial_s(tmp_path):
    prepare = execute(examples("tutorials/inputs.md"), tmp_path)["prepare"]
    photo = np.random.default_rng(0).integers(0, 256, (90, 131, 3), "uint8")
    tools.assert_same(prepare(photo)[0], crops.crop(photo, 64, None))


@pytest.mark.slow
@pytest.mark.parametrize("page", marks.others_full(["README.md"], _ON_RANKS))
def test_examples_on_two_ranks(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for script in (script for script in scripts(page) if "hvd.init(" in script):
        (tmp_path / "train.py").write_text(script)
        result = launch("gloo", 2, "train.py")
        assert result.returncode == 0, result.stderr
    assert page != "docs/horovod.md" or (tmp_path / "model.keras").exists()


def test_links_lead_to_files():
    patterns = ("*.md", "docs/*.md", "notebooks/*.md", "notebooks/*.ipynb", "tutorials/**/*.md")
    links = [
        (page, target)
        for pattern in patterns
        for page in tools.ROOT.glob(pattern)
        for target in re.findall(r"\]\((?!https?:)([\w./-]+)[#)]", page.read_text(encoding="utf-8"))
    ]
    assert links
    for page, target in links:
        assert (page.parent / target).exists(), f"{page.name} links to {target}"
