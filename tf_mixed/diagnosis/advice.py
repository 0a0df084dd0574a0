"""Puts the measurements of a diagnosis into words."""

from __future__ import annotations

import math
from collections.abc import Sequence

import keras

from tf_mixed.diagnosis.measure import Measurements
from tf_mixed.diagnosis.report import LayerReport

_TOLERATED_ERROR = 0.02
_TOLERATED_UNDERFLOW = 0.01
_ADAM_EPSILON = 1e-7


def _some(names: Sequence[str]) -> str:
    shown = ", ".join(f"'{name}'" for name in names[:5])
    return shown + (f" and {len(names) - 5} more" if len(names) > 5 else "")


def verdict(
    layers: Sequence[LayerReport], seen: Measurements, overflow: str | None, float32: list[str]
) -> tuple[str, str]:
    """The optimizer that the model needs, and the reasons."""
    adaptive, dynamic = "AdaptiveLossScaleOptimizer", "DynamicLossScaleOptimizer"
    if not seen.reference_is_finite:
        bad = [x.path for x in layers if x.activations and x.activations[1] == math.inf]
        where = f"first at layer '{bad[0]}'" if bad else "in the loss or the backward pass"
        return dynamic, (
            f"The model gives NaN or infinity in float32 too, {where}. Float16 is not the cause, "
            "and no optimizer cures it: check the data, the weights and the loss."
        )
    if overflow is not None:
        return adaptive, (
            f"The forward pass overflows float16, first at layer '{overflow}'. No loss scale "
            f"cures that. Keep {_some(float32 or [overflow])} in float32, as "
            "`tf_mixed.to_mixed(model, sample=x)` does, and diagnose the result to choose an "
            "optimizer."
        )
    errors = [(x.error["one_scale"], x.error["per_layer"], x.path) for x in layers if x.error]
    if broken := [path for _, per_layer, path in errors if per_layer == math.inf]:
        return adaptive, (
            f"The gradients of {_some(broken[::-1])} are not finite in float16 under any scale, "
            "although every layer's output is. Keep the first of these and the loss in float32."
        )
    starved = [e for e in errors if e[0] > max(_TOLERATED_ERROR, 2 * e[1])]
    no_float32 = "No layer overflows, so none needs float32."
    if starved:
        one, per_layer, path = max(starved)
        return adaptive, (
            f"This model needs per-layer scaling: use `tf_mixed.{adaptive}`. Under one scale of "
            f"2**{math.log2(seen.one_scale):.0f}, the "
            f"gradients of {len(starved)} layers suffer. That of '{path}' is off by {one:.0%}, "
            f"against {per_layer:.1%} with per-layer scales. {no_float32}"
        )
    # Gradients drift apart as a model learns, so one that just fits at first will not for long.
    lost = [
        (x.underflow["one_scale"] - x.underflow["per_layer"], x.path) for x in layers if x.error
    ]
    share, path = max(lost, default=(0.0, ""))
    if share > _TOLERATED_UNDERFLOW:
        return adaptive, (
            f"One scale has no room to spare: use `tf_mixed.{adaptive}`. Under one scale of "
            f"2**{math.log2(seen.one_scale):.0f} the gradients are still close, but {share:.0%} of "
            f"those of '{path}' are flushed already, and training may widen the range. {no_float32}"
        )
    worst, _, path = max(errors, default=(0.0, 0.0, ""))
    explained = worst <= 0.1 or seen.distorted is not None or seen.is_random
    rest = (
        f" The gradient of '{path}' is off by {worst:.0%} under any scaling, so the cause is "
        "rounding in the forward pass. Token ids must be passed as integers; otherwise keep the "
        "layer in float32."
    )
    return dynamic, (
        f"One scale is enough: at these weights, `tf_mixed.{dynamic}` gives the gradients that "
        f"per-layer scaling would. {no_float32}{'' if explained else rest}"
    )


def warnings_for(
    model: keras.Model, seen: Measurements, paths: dict[keras.Layer, str]
) -> list[str]:
    found = list(seen.notices)
    if seen.distorted is not None:
        order = [*(layer for layer in seen.reference if layer is not model), None]
        following = order[order.index(seen.distorted) + 1] if seen.distorted in order else None
        end = "the loss" if following is None else f"the output of '{paths[following]}'"
        found.append(
            f"A custom gradient between layer '{paths[seen.distorted]}' and {end} is not linear. "
            "Any loss scaling distorts it, because it sees scaled values. To clip, use the "
            "optimizer's `clipnorm` or `clipvalue`."
        )
    if seen.is_random:
        found.append("Two float32 runs differ, so the errors include the model's own randomness.")
    if seen.fallback_ops:
        found.append(
            f"These ops fall back to the outer scale, since they are not known to be linear: "
            f"{_some(seen.fallback_ops)}. Their results are right, but may underflow."
        )
    return found + _about_epsilon(model, seen, paths)


def _about_epsilon(
    model: keras.Model, seen: Measurements, paths: dict[keras.Layer, str]
) -> list[str]:
    optimizer = getattr(model, "optimizer", None)
    inner = getattr(optimizer, "inner_optimizer", optimizer)
    epsilon = _ADAM_EPSILON if inner is None else getattr(inner, "epsilon", 0)
    sizes = {x: math.sqrt(norm / size) for x, (_, norm, _, size) in seen.sums["one_scale"].items()}
    swamped = {paths[layer]: size for layer, size in sizes.items() if 0 < size < epsilon}
    if not swamped:
        return []
    smallest = min(swamped.values())
    return [
        f"The gradients of {_some(list(swamped))} are so small (down to {smallest:.0e}) that "
        f"{'Adam' if inner is None else type(inner).__name__}'s epsilon of {epsilon:g} swamps "
        f"them, in float32 too. Try `epsilon={max(smallest / 10, 1e-18):.0e}`."
    ]
