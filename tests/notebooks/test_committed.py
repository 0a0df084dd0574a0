"""The notebooks are committed as they ran, from top to bottom, with nothing amiss."""

import re

import nbformat
import pytest

from tests.helpers import tools

NOTEBOOKS = sorted((tools.ROOT / "notebooks").glob("*.ipynb"))
FIRST_RUN, *COURSE = NOTEBOOKS


def check_outputs(path):
    cells = nbformat.read(path, 4).cells
    code = [cell for cell in cells if cell.cell_type == "code"]
    assert [cell.execution_count for cell in code] == list(range(1, len(code) + 1))
    outputs = [output for cell in code for output in cell.outputs]
    assert any("image/png" in output.get("data", {}) for output in outputs)
    for output in outputs:
        text = output.get("text") or output.get("data", {}).get("text/plain", "")
        assert output.output_type != "error"
        assert not re.search(r"Traceback|site-packages|/tmp/", text), text
    headings = re.findall(r"^#+ (.+)", "\n".join(c.source for c in cells if c not in code), re.M)
    ending = ["The report"] if path.name == FIRST_RUN.name else ["Exercise", "Solution"]
    assert headings[-len(ending) :] == ending


@pytest.mark.parametrize("notebook", NOTEBOOKS, ids=lambda path: path.stem)
def test_outputs(notebook):
    check_outputs(notebook)
