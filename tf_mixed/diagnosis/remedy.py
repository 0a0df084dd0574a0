"""The advice about float32 layers that `diagnose` gives, after it has tried it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import keras

from tf_mixed.compare import layer_names, probe
from tf_mixed.compare.batches import Batch
from tf_mixed.compare.objectives import Objective
from tf_mixed.diagnosis import findings, layer_policies, trials
from tf_mixed.diagnosis.findings import Finding


@dataclass(frozen=True)
class Float32Advice:
    findings: list[Finding]
    float32_layers: list[str]
    is_effective: bool  # whether `to_mixed` with those layers was free of faults
    runnable: layer_policies.Policies  # the narrow layers, less those that raise
    find_underflow: Callable[[], list[Finding]]  # where a single scale loses the gradient


def find(
    model: keras.Model, objective: Objective, half: layer_policies.Policies, data: Sequence[Batch]
) -> Float32Advice:
    if not half:
        return Float32Advice([], [], True, half, list)
    runs = [(objective, batch, batch is data[0]) for batch in data]
    choices = layer_policies.find_layers_to_keep(model, half, runs, as_copy=False)
    kept = trials.layers_in(choices)
    found = findings.of(choices, kept)
    first = layer_policies.trials_of(model, half, *runs[0], as_copy=False)
    runnable = half
    if choices and first.run([]).error is not None:
        runnable = (
            layer_policies.reduced(model, half, kept) if first.run(kept).error is None else {}
        )

    # The copy differs: its containers cast nothing, and its last layers are float32.
    advised = [layer for layer in kept if not layer_policies.only_holds_layers(layer, model)]
    more: list[trials.LayersToKeep] = []
    if choices:
        inputs = [data[0].x] if probe.has_call(model) else []
        of_copy = layer_policies.of_to_mixed(model, advised, inputs, "mixed_float16")
        more = layer_policies.find_layers_to_keep(model, of_copy, runs, as_copy=True)
    called = {point.layer: None for point in first.reference.points}
    order = called | layer_names.nested_paths(model)
    paths, needed = layer_names.layer_paths(model), {*advised, *trials.layers_in(more)}
    names = [paths[layer] for layer in order if layer in needed]
    is_effective = all(choice.layers for choice in more)
    return Float32Advice(
        found, names, is_effective, runnable, lambda: findings.of_underflow(first, kept)
    )
