"""What a reader who copies a tutorial relies on."""

import ast
import os
import re
import subprocess

import pytest

import tf_mixed
from tests.helpers import tools

TUTORIALS = tools.ROOT / "tutorials"


def imports(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_the_tutorials_use_only_public_names():
    public = {"tf_mixed.horovod", *(f"tf_mixed.{name}" for name in tf_mixed.__all__)}
    used = set()
    for path in TUTORIALS.rglob("*.py"):
        used |= {name for name in imports(path) if name.startswith("tf_mixed.")}
        used |= set(re.findall(r"tf_mixed\.\w+", path.read_text(encoding="utf-8")))
    assert used and used <= public


@pytest.mark.parametrize("script", ["starter.py", "fields.py"])
def test_a_script_to_copy_stands_alone(script):
    assert not any(name.startswith("course") for name in imports(TUTORIALS / script))


def test_the_course_leaves_the_training_to_the_scripts():
    paths = list((TUTORIALS / "course").rglob("*.py"))
    training = re.compile(r"\.fit\(|\.compile\(o|set_global_policy|Optimizer\(|autocast\(")
    assert paths and not [path for path in paths if training.search(path.read_text("utf-8"))]


@pytest.mark.parametrize(
    ("slurm", "ranks"),
    [({"SLURM_NTASKS_PER_NODE": "4"}, 4), ({"SLURM_NTASKS_PER_NODE": "4", "SLURM_NTASKS": "2"}, 2)],
)
def test_one_node_counts_its_ranks_with_or_without_slurm_ntasks(tmp_path, slurm, ranks):
    command = ["bash", "tutorials/slurm/one_node.sbatch", "train.py", "--output", tmp_path]
    environment = {"PATH": os.environ["PATH"], "PYTHON": "echo", **slurm}
    output = subprocess.check_output(command, cwd=tools.ROOT, env=environment, text=True)
    assert f"-np {ranks} echo train.py" in output
