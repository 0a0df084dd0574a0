"""The package has the shape that docs/contributing.md draws."""

import ast
import collections
import re

import grimp
import pytest

from tests.helpers import tools

SOURCES = sorted((tools.ROOT / "tf_mixed").rglob("*.py"))


@pytest.fixture(scope="module")
def graph():
    return grimp.build_graph("tf_mixed", cache_dir=None)


@pytest.mark.parametrize("package", ["tf_mixed", "tf_mixed.autocasting"])
def test_each_part_imports_only_from_those_before_it_in_the_map(graph, package):
    page = (tools.ROOT / "docs/contributing.md").read_text(encoding="utf-8")
    table = page.partition(f"| In `{package.replace('.', '/')}/` |")[2].partition("\n\n")[0]
    cells = " ".join(re.findall(r"^\|([^|]*)\|", table, re.MULTILINE))
    parts = [f"{package}.{name}" for name in re.findall(r"`(\w+)(?:\.py|/)`", cells)]
    assert set(parts) == graph.find_children(package)
    assert graph.find_illegal_dependencies_for_layers(parts[::-1]) == set()


@pytest.mark.parametrize(
    ("importer", "imported"), [("optimizers", "autocasting"), ("horovod", "diagnosis")]
)
def test_features_that_know_nothing_of_each_other(graph, importer, imported):
    assert not graph.chain_exists(f"tf_mixed.{importer}", f"tf_mixed.{imported}", as_packages=True)


def test_delayed_scaling_has_one_way_in(graph):
    inside = graph.find_descendants("tf_mixed.autocasting.delayed")
    ways = {(a, b) for b in inside for a in graph.find_modules_that_directly_import(b) - inside}
    assert ways == {("tf_mixed.autocasting.api", "tf_mixed.autocasting.delayed.retaking")}


def test_an_import_only_defines_names():
    """So no feature attaches by one. `tests/compat/test_patches.py` watches the libraries."""
    found = set()
    for path in SOURCES:
        for node in ast.parse(path.read_text()).body:
            is_call = isinstance(node, ast.Expr) and not isinstance(node.value, ast.Constant)
            targets = node.targets if isinstance(node, ast.Assign) else []
            changes = any(isinstance(x, ast.Attribute | ast.Subscript) for x in targets)
            if is_call or changes or isinstance(node, ast.AugAssign | ast.For | ast.With):
                found.add(str(path.relative_to(tools.ROOT)))
    # The first checks the versions, and the second hands on Horovod's own names.
    assert found == {"tf_mixed/environment.py", "tf_mixed/horovod/__init__.py"}


def test_no_two_classes_share_a_name():
    nodes = (node for path in SOURCES for node in ast.parse(path.read_text()).body)
    counts = collections.Counter(node.name for node in nodes if isinstance(node, ast.ClassDef))
    assert [name for name, count in counts.items() if count > 1] == []


@pytest.mark.parametrize(
    ("folder", "later"),
    [
        ("tf_mixed", "course|tutorials|benchmarks|tests"),
        ("tutorials", "benchmarks|tests"),
        ("benchmarks", "tests"),
    ],
)
def test_the_top_folders_import_one_way(folder, later):
    texts = {path: path.read_text() for path in (tools.ROOT / folder).rglob("*.py")}
    pattern = re.compile(rf"^\s*(from|import) ({later})\b", re.MULTILINE)
    assert texts and not [path for path, text in texts.items() if pattern.search(text)]
