"""Compiles exported training steps for an NVIDIA H200, and counts what they would do there.

python -m benchmarks.counts FOLDER/convnet [FOLDER/transformer ...]

It needs `jax[cuda12]`, but neither a GPU nor TensorFlow. Nothing is autotuned and nothing runs, so
a count is not a time. Each optimized program is left beside its source, to show what was fused.
"""

from __future__ import annotations

import argparse
import functools
import gzip
import json
import os
from pathlib import Path
from typing import Any

os.environ["JAX_PLATFORMS"] = "cpu"  # else JAX looks for a real card

import jax
from jax._src.interpreters import mlir
from jax._src.lib import xla_client
from jax._src.lib.mlir import ir
from jax.experimental import topologies
from jax.extend import backend

from benchmarks import hlo, timing

# The cards' published figures, under the names of XLA's GpuDeviceInfoProto.
_ALL_CARDS = {
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "registers_per_block_limit": 2**16,
    "registers_per_core_limit": 2**16,
    "shared_memory_per_block": 48 * 2**10,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 2**16 - 1,
    "block_dim_limit_z": 2**16 - 1,
}
CARDS = ("H200", "V100", "T4")
_BY_CARD = {
    "core_count": (132, 80, 40),
    "fpus_per_core": (128, 64, 64),
    "clock_rate_ghz": (1.98, 1.53, 1.59),
    "memory_bandwidth": (4_800_000_000_000, 900_000_000_000, 320_000_000_000),
    "device_memory_size": (151_397_597_184, 16 * 2**30, 16 * 2**30),
    "l2_cache_size": (50 * 2**20, 6 * 2**20, 4 * 2**20),
    "threads_per_core_limit": (2048, 2048, 1024),
    "shared_memory_per_block_optin": (227 * 2**10, 96 * 2**10, 64 * 2**10),
    "shared_memory_per_core": (228 * 2**10, 96 * 2**10, 64 * 2**10),
    "cuda_compute_capability": ("{ major: 9 }", "{ major: 7 }", "{ major: 7 minor: 5 }"),
}


@functools.cache
def described_card(card: str) -> Any:
    """A device that XLA can compile for, but not run on."""
    jax.devices()  # loads the plugin for CUDA
    own = {name: values[CARDS.index(card)] for name, values in _BY_CARD.items()}
    figures = " ".join(f"{name}: {value}" for name, value in (_ALL_CARDS | own).items())
    target = (
        f'gpu_device_info {{ {figures} }} platform_name: "CUDA" '
        f'device_description_str: "NVIDIA {card}" dnn_version_info {{ major: 9 minor: 10 }}'
    )
    topology = topologies.get_topology_desc(platform="cuda", target_config=target, topology="1x1x1")
    return topology.devices[0]


def count(path: Path, card: Any) -> tuple[hlo.Cost, int]:
    """The cost of one step, and the bytes of its temporary buffers."""
    source = json.loads(gzip.decompress(path.read_bytes()))["stablehlo"]
    options = backend.get_compile_options(num_replicas=1, num_partitions=1)
    with mlir.make_ir_context():
        program = card.client.compile(
            ir.Module.parse(source), xla_client.DeviceList((card,)), options
        )
    text = program.hlo_modules()[0].to_string()
    path.with_name(path.name.removesuffix(".json.gz") + ".hlo").write_text(text)
    return hlo.cost(text), program.get_compiled_memory_stats().temp_size_in_bytes


def compare(folder: Path, card: Any) -> None:
    paths = {path.name.removesuffix(".json.gz"): path for path in sorted(folder.glob("*.json.gz"))}
    if "stock" not in paths:
        raise SystemExit(f"{folder} has no stock.json.gz. Run `python -m benchmarks.export` first.")
    counts = {name: count(path, card) for name, path in paths.items()}
    stock, stock_memory = counts["stock"]
    rows = [
        [
            name,
            f"{cost.bytes / stock.bytes:.3f} ({cost.bytes / 1e9:.2f} GB)",
            f"{cost.kernels / stock.kernels:.3f} ({cost.kernels})",
            str(cost.waits),
            f"{memory / stock_memory:.3f}",
        ]
        for name, (cost, memory) in counts.items()
    ]
    title = f"{folder.name}, counted over stock"
    timing.table([title, "bytes", "kernels", "waits for the host", "temporary memory"], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", type=Path, nargs="+", help="each with one model's programs")
    folders, card = parser.parse_args().folders, described_card()
    for folder in folders:
        compare(folder, card)
