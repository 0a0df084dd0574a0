"""Compiles exported steps for NVIDIA cards, and counts what they would do there.

python -m benchmarks.counts FOLDER/convnet [FOLDER/transformer ...] [--cards H200 V100 T4]

It fails if a count passes its limit in `limits.py`.
It needs `jax[cuda12]`, but neither a GPU nor TensorFlow. Nothing is autotuned and nothing runs, so
a count is not a time. Each optimized program is left beside its source, to show what was fused.
"""

from __future__ import annotations

import argparse
import base64
import functools
import gzip
import itertools
import json
import multiprocessing
import os
from concurrent.futures import Executor, ProcessPoolExecutor
from pathlib import Path
from typing import Any

os.environ["JAX_PLATFORMS"] = "cpu"  # else JAX looks for a real card
# No kernel will run, so spare their optimization. XLA's own passes are as ever.
os.environ["XLA_FLAGS"] = (
    "--xla_backend_optimization_level=0 --xla_gpu_disable_gpuasm_optimizations"
)

import jax
from jax._src.interpreters import mlir
from jax._src.lib import xla_client
from jax._src.lib.mlir import ir
from jax.experimental import topologies
from jax.extend import backend

from benchmarks.common import timing
from benchmarks.counts import hlo, limits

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


def count(path: Path, card: str) -> limits.Count:
    exported = json.loads(gzip.decompress(path.read_bytes()))
    protos = map(base64.b64decode, exported.get("clusters", ()))
    sources = [*map(xla_client._xla.mlir.hlo_to_stablehlo, protos), exported.get("stablehlo")]
    device, texts = described_card(card), []
    options = backend.get_compile_options(num_replicas=1, num_partitions=1)
    for source in filter(None, sources):
        with mlir.make_ir_context():
            module = ir.Module.parse(hlo.without_copies(str(ir.Module.parse(source))))
            program = device.client.compile(module, xla_client.DeviceList((device,)), options)
        texts.append(program.hlo_modules()[0].to_string())
    path.with_name(path.name.replace(".json.gz", f".{card}.hlo")).write_text("\n".join(texts))
    unfused = hlo.Cost(*exported.get("unfused", ()))
    cost = functools.reduce(hlo.Cost.plus, map(hlo.cost, texts), unfused)
    if "unfused" in exported:
        return limits.Count(*cost, memory=None)
    memory = program.get_compiled_memory_stats()
    return limits.Count(*cost, memory.temp_size_in_bytes, hlo.bytes_held(memory))


def compare(folder: Path, card: str, pool: Executor) -> list[str]:
    """Prints a table, and returns the limits that were passed."""
    paths = {path.name.removesuffix(".json.gz"): path for path in sorted(folder.glob("*.json.gz"))}
    if (
        baseline := next(
            (name for name in ("stock", "float32", *sorted(paths)[::-1]) if name in paths), None
        )
    ) is None:
        raise SystemExit(
            f"{folder} has no program. Run `python -m benchmarks.counts.export` first."
        )
    counts = dict(zip(paths, pool.map(count, paths.values(), itertools.repeat(card)), strict=True))
    base = counts[baseline]
    rows = [
        [
            name,
            f"{c.bytes / base.bytes:.3f} ({c.bytes / 1e9:.2f} GB)",
            f"{c.kernels / base.kernels:.3f} ({c.kernels})",
            str(c.waits),
            f"{c.memory / base.memory:.3f} ({c.memory / 1e9:.2f} GB)" if base.memory else "",
            f"{c.total / base.total:.3f} ({c.total / 1e9:.3f} GB)" if base.total else "",
        ]
        for name, c in counts.items()
    ]
    title = f"{folder.name}, counted for a {card}, over {baseline}"
    columns = ["bytes", "kernels", "waits for the host", "temporary memory", "total memory"]
    timing.table([title, *columns], rows)
    return limits.passed(folder.name, card, counts)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", type=Path, nargs="+", help="each with one model's programs")
    parser.add_argument("--cards", nargs="+", choices=CARDS, default=CARDS)
    options = parser.parse_args()
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        pairs = itertools.product(options.folders, options.cards)
        failures = [failure for pair in pairs for failure in compare(*pair, pool)]
    if failures:
        raise SystemExit("\n".join(failures))
