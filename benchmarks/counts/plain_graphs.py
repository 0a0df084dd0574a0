"""Writes what a step without `jit_compile` runs, for `benchmarks.counts`.

python -m benchmarks.counts.plain_graphs FOLDER [--models ...]

The step runs once on the CPU, in the forms that suit a GPU. Each op that TensorFlow runs by itself
counts as one kernel, with its inputs and outputs. Each cluster is written out, to be compiled.
"""

from __future__ import annotations

import argparse
import base64
import functools
import math
import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

_DUMPS = tempfile.TemporaryDirectory()
os.environ["XLA_FLAGS"] = f"--xla_dump_to={_DUMPS.name} --xla_dump_hlo_as_proto"
os.environ["TF_ENABLE_ONEDNN_OPTS"] = "0"  # its fused ops exist only on a CPU

import keras
import tensorflow as tf
from tensorflow.compiler.xla.service import hlo_pb2

from benchmarks.counts import export
from benchmarks.zoo import workloads
from tf_mixed.autocasting.fusion import clusters
from tf_mixed.graph import op_types

MODELS = ("residual", "transformer")
_SHARE_OF_BATCH = 8  # since the step has to run
_NO_KERNEL = op_types.SHAPE_OPS | frozenset(
    """_Arg _Retval _XlaCompile _XlaMerge _XlaRun AssignVariableOp Const EnsureShape ExpandDims
    Identity IdentityN Merge NoOp PreventGradient ReadVariableOp Reshape Squeeze StopGradient Switch
    VarHandleOp XlaLaunch""".split()
)


def executed(function: Callable[[], Any]) -> dict[str, Any]:
    """Only a session reports each op that it ran, so the traced graph is given to one."""
    with workloads.traced_for(gpu=True):
        concrete = tf.function(function, autograph=False).get_concrete_function()
    values = {id(variable.handle): variable.numpy() for variable in concrete.variables}
    captures = [(inner.name, outer) for outer, inner in concrete.graph.captures]
    given = {name: values[id(t)] if id(t) in values else t.numpy() for name, t in captures}
    config = tf.compat.v1.ConfigProto()
    if clusters.marks_for_xla(concrete.graph):
        # On a CPU alone, that pass joins unary ops into one that splits a cluster.
        rewriting = config.graph_options.rewrite_options
        rewriting.arithmetic_optimization = rewriting.OFF
    with tf.Graph().as_default(), tf.compat.v1.Session(config=config) as session:
        variables = {name: tf.compat.v1.Variable(value) for name, value in given.items()}
        inputs = {
            n: variables[n].handle if id(t) in values else variables[n] * 1 for n, t in captures
        }
        ends = [x.name for x in (*concrete.graph.outputs, *concrete.graph.control_outputs)]
        ends = tf.import_graph_def(concrete.graph.as_graph_def(), inputs, ends)
        session.run(tf.compat.v1.global_variables_initializer())
        options = tf.compat.v1.RunOptions(trace_level="FULL_TRACE", output_partition_graphs=True)
        session.run(ends, options=options, run_metadata=(ran := tf.compat.v1.RunMetadata()))
    return {"unfused": _unfused(ran), "clusters": _take_dumps()}


def _unfused(ran: Any) -> list[int]:
    """The bytes and the number of the ops outside the clusters. Shapes stay on the host."""
    nodes = {node.name: node for graph in ran.partition_graphs for node in graph.node}
    stats = [s for device in ran.step_stats.dev_stats for s in device.node_stats]
    outputs = {(s.node_name, o.slot): o.tensor_description for s in stats for o in s.output}

    def size(name: str) -> int:
        producer, _, slot = name.partition(":")
        if (tensor := outputs.get((producer, int(slot or 0)))) is None:
            return 0
        return math.prod(d.size for d in tensor.shape.dim) * (tf.as_dtype(tensor.dtype).size or 0)

    moved = [
        sum(map(size, [*node.input, *(f"{node.name}:{o.slot}" for o in s.output)]))
        for s in stats
        if (node := nodes.get(s.node_name)) and node.op not in _NO_KERNEL
        if not (s.output and all(o.tensor_description.dtype == tf.int32 for o in s.output))
    ]
    return [sum(moved), len(moved)]


def _take_dumps() -> list[str]:
    modules = []
    for path in sorted(Path(_DUMPS.name).iterdir()):
        if path.name.endswith("before_optimizations.hlo.pb"):
            module = hlo_pb2.HloProto.FromString(path.read_bytes()).hlo_module
            modules.append(base64.b64encode(module.SerializeToString()).decode())
        path.unlink()
    return modules


def _gradients(model: keras.Model, batch: Any) -> Any:
    with tf.GradientTape() as tape:
        loss = model.loss(batch[1], model(batch[0], training=True))
    return tape.gradient(loss, model.trainable_weights)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--models", nargs="+", choices=workloads.MODELS, default=MODELS)
    options = parser.parse_args()
    for name in options.models:
        for method in ("float32", "autocast"):
            build = functools.partial(workloads.MODELS[name], True)
            model, batch = workloads.compiled(build, method, jit_compile=False)
            batch = tuple(part[: max(len(part) // _SHARE_OF_BATCH, 1)] for part in batch)
            model.optimizer.build(model.trainable_variables)
            steps = {"tape": functools.partial(_gradients, model), "fit": export.step_of_fit(model)}
            for kind, step in steps.items():
                found = executed(functools.partial(step, batch))
                export.write(found, options.folder / f"{name}-plain-{kind}", method)


if __name__ == "__main__":
    main()
