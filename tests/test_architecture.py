"""The package has the shape that docs/contributing.md draws, and its released names stay."""

import pickle
import re

import grimp
import pytest

import tf_mixed
from tests.helpers import tools


def test_each_part_imports_only_from_those_before_it_in_the_map():
    page = (tools.ROOT / "docs/contributing.md").read_text(encoding="utf-8")
    table = page.partition("| In `tf_mixed/` |")[2].partition("\n\n")[0]
    cells = " ".join(re.findall(r"^\|([^|]*)\|", table, re.MULTILINE))
    parts = [f"tf_mixed.{name}" for name in re.findall(r"`(\w+)(?:\.py|/)`", cells)]
    graph = grimp.build_graph("tf_mixed", cache_dir=None)
    assert set(parts) == graph.find_children("tf_mixed")
    assert graph.find_illegal_dependencies_for_layers(parts[::-1]) == set()


@pytest.mark.parametrize(
    "path",
    """callbacks.monitor.LossScaleMonitor callbacks.overflow_guard.OverflowGuard
    casting.autocast.autocast casting.autocast.autocast_summary diagnosis.convert.to_mixed
    diagnosis.diagnose.diagnose finite.all_finite optimizers.adaptive.AdaptiveLossScaleOptimizer
    optimizers.dynamic.DynamicLossScaleOptimizer
    optimizers.fixed.FixedLossScaleOptimizer""".split(),
)
def test_a_pickle_finds_each_name_in_the_module_where_it_was_released(path):
    module, _, name = path.rpartition(".")
    assert pickle.loads(f"ctf_mixed.{module}\n{name}\n.".encode()) is getattr(tf_mixed, name)
