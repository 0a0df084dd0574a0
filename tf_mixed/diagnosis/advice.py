"""Puts the measurements of a diagnosis into words."""

from __future__ import annotations

import math
from collections.abc import Sequence

import keras

from tf_mixed.autocasting import marking
from tf_mixed.autocasting.check import messages
from tf_mixed.autocasting.check.search import Fault
from tf_mixed.autocasting.weights import storage, widening
from tf_mixed.compare import layer_names
from tf_mixed.compat import keras_layers, keras_models, keras_optimizers
from tf_mixed.diagnosis.findings import Finding
from tf_mixed.diagnosis.measure import FIRST_SCALE, Measurements
from tf_mixed.diagnosis.remedy import Float32Advice
from tf_mixed.diagnosis.report import LayerReport

_ADAPTIVE, _DYNAMIC = "AdaptiveLossScaleOptimizer", "DynamicLossScaleOptimizer"
_FAR_ABOVE = 2.0**4
_TOLERATED_ERROR = 0.02
_TOLERATED_UNDERFLOW = 0.01
_ADAM_EPSILON = 1e-7


def _some(names: Sequence[str]) -> str:
    shown = ", ".join(f"'{name}'" for name in names[:5])
    return shown + (f" and {len(names) - 5} more" if len(names) > 5 else "")


def verdict(
    model: keras.Model,
    layers: Sequence[LayerReport],
    measured: Measurements,
    overflow: str | None,
    remedy: Float32Advice,
    rounding: Sequence[Fault],
    why_autocast: str,
) -> tuple[str, str, list[Finding]]:
    """The optimizer that the model needs, the reasons, and the findings behind them."""
    if not measured.reference_is_finite:
        bad = [x.path for x in layers if x.activations and x.activations[1] == math.inf]
        where = f"first at layer '{bad[0]}'" if bad else "in the loss or the backward pass"
        text = (
            f"The model gives NaN or infinity in float32 too, {where}. Float16 is not the cause, "
            "and no optimizer cures it: check the data, the weights and the loss."
        )
        return _DYNAMIC, text, []
    paths = layer_names.paths_with_model(model)
    culprits = [
        Finding(paths[product.layer], op, "rounding", fault.what.startswith("the gradient"))
        for fault in rounding
        for product, op in fault.products.items()
    ]
    if marking.is_on(model):
        return _DYNAMIC, _about_autocast(model, layers, rounding, why_autocast), culprits
    if remedy.findings or remedy.float32_layers:
        text = " ".join([_about_faults(remedy, overflow), *_about_rounding(model, rounding)])
        return _ADAPTIVE, text, list(dict.fromkeys([*remedy.findings, *culprits]))
    if rounding:
        return (
            _ADAPTIVE,
            f"{' '.join(_about_rounding(model, rounding))} No loss scale cures that.",
            culprits,
        )
    optimizer, text = _about_scales(layers, measured)
    found = remedy.find_underflow() if optimizer == _ADAPTIVE else []
    if overflow is not None:
        last = f"Layer '{overflow}' overflows float16, which did no harm to these batches."
    elif _worst(layers, "per_layer")[0] <= _TOLERATED_ERROR:
        last = "No layer overflows, so none needs float32."
    else:
        last = _about_the_rest(layers, measured)
    return optimizer, " ".join([text, *map(str, found), last]), found


def _worst(layers: Sequence[LayerReport], method: str) -> tuple[float, str]:
    return max(((x.error[method], x.path) for x in layers if x.error), default=(0.0, ""))


def _about_rounding(model: keras.Model, rounding: Sequence[Fault]) -> list[str]:
    sentences = [messages.cause(model, fault) for fault in rounding]
    if any(fault.products for fault in rounding):
        sentences.append(
            "Under `autocast`, `fit`, `evaluate` and `predict` move those products to float32. For "
            "direct calls, give this data to `autocast` as its `sample`."
        )
    return [*sentences, *[text for o in rounding if (text := messages.about_tf32(o))][:1]]


def why_only_autocast(model: keras.Model) -> str:
    """Why a model that is not under `autocast` must be judged as if it were. Mostly nothing."""
    if marking.is_on(model):
        return ""
    if widening.narrow_layers(model) or storage.stored_weights(model):
        return "The weights have 16 bits, so Keras alone would also sum and update in 16 bits."
    has_int8 = any(layer.quantization_mode == "int8" for layer in keras_layers.all_layers(model))
    return "Keras cannot run int8 layers under `mixed_float16`." if has_int8 else ""


def _about_autocast(
    model: keras.Model, layers: Sequence[LayerReport], rounding: Sequence[Fault], reason: str
) -> str:
    error, path = _worst(layers, "no_scaling")
    text = "The model runs under `autocast`, and so needs no loss scale."
    if reason:
        text = f"{reason} Use `tf_mixed.autocast(model)`, as this diagnosis did."
    if rounding:
        return " ".join([text, *_about_rounding(model, rounding)])
    if not path:
        return f"{text} Its outputs are float32's, and it has no gradient to compare."
    if error <= _TOLERATED_ERROR:
        return f"{text} Its gradients are within {error:.1%} of float32's."
    if error == math.inf:
        return f"{text} The gradient of '{path}' is not finite. Look there for `sqrt` of zero."
    return (
        f"{text} The gradient of '{path}' is off by {error:.0%}, but no single product causes "
        "that. The model is as sensitive in any 16-bit format, or that gradient is nearly zero."
    )


def _about_faults(remedy: Float32Advice, overflow: str | None) -> str:
    causes = " ".join(map(str, remedy.findings))
    if overflow is not None:
        causes = f"The forward pass overflows float16, first at layer '{overflow}'. {causes}"
    text = f"{causes.strip()} No loss scale cures that."
    if not remedy.is_effective:
        return f"{text} Nor did any choice of float32 layers. Use `tf_mixed.autocast(model)`."
    kept = f"keep {_some(remedy.float32_layers)} in float32" if remedy.float32_layers else ""
    return (
        f"{text} Use `tf_mixed.autocast(model)` on the float32 model. Or "
        f"{kept or 'leave the inputs and outputs in float32'}, as "
        "`tf_mixed.to_mixed(model, sample=x)` does: that cured it on these batches. Then diagnose "
        "the result to choose an optimizer."
    )


def _about_scales(layers: Sequence[LayerReport], measured: Measurements) -> tuple[str, str]:
    exponent = round(math.log2(measured.one_scale))
    errors = [(x.error["one_scale"], x.error["per_layer"], x.path) for x in layers if x.error]
    if underflowing := [e for e in errors if e[0] > max(_TOLERATED_ERROR, 2 * e[1])]:
        one, per_layer, path = max(underflowing)
        return _ADAPTIVE, (
            f"This model needs per-layer scaling: use `tf_mixed.{_ADAPTIVE}`. Under one scale of "
            f"2**{exponent}, the gradients of {len(underflowing)} layers suffer. That of '{path}' "
            f"is off by {one:.0%}, against {per_layer:.1%} with per-layer scales."
        )
    # Gradients drift apart as a model learns, so one that just fits at first will not for long.
    lost = [
        (x.underflow["one_scale"] - x.underflow["per_layer"], x.path) for x in layers if x.error
    ]
    share, path = max(lost, default=(0.0, ""))
    if share > _TOLERATED_UNDERFLOW:
        return _ADAPTIVE, (
            f"One scale has no room to spare: use `tf_mixed.{_ADAPTIVE}`. Under one scale of "
            f"2**{exponent} the gradients are still close, but {share:.0%} of those of '{path}' "
            "are flushed already, and training may widen the range."
        )
    text = (
        f"One scale is enough: at these weights, `tf_mixed.{_DYNAMIC}` gives the gradients that "
        "per-layer scaling would."
    )
    if measured.one_scale > _FAR_ABOVE * FIRST_SCALE:
        text += f" Give it `initial_scale=2.0**{exponent}`, since it grows only slowly."
    return _DYNAMIC, text


def _about_the_rest(layers: Sequence[LayerReport], measured: Measurements) -> str:
    error, path = _worst(layers, "per_layer")
    if error == math.inf:
        return (
            f"The gradient of '{path}' is not finite in float16 under any scale, although every "
            "layer's output is. Use `tf_mixed.autocast(model)` on the float32 model."
        )
    text = f"The gradient of '{path}' is off by {error:.0%} under any scaling"
    if measured.distorted is not None or measured.is_random:
        return f"{text}: see the warnings."
    return (
        f"{text}. No single op is to blame: the rounding of many adds up. `tf_mixed.autocast` "
        "rounds in the products alone."
    )


def warnings_for(
    model: keras.Model, measured: Measurements, paths: dict[keras.Layer, str]
) -> list[str]:
    found = list(measured.notices)
    if count := sum(weight.trainable for weight in storage.stored_weights(model)):
        found.append(
            f"The gradients of {count} trainable 16-bit weights were left out, since they need a "
            "float32 copy of the model. Freeze them, or enable LoRA, as you will for training."
        )
    if measured.distorted is not None:
        order = [*(layer for layer in measured.reference if layer is not model), None]
        following = (
            order[order.index(measured.distorted) + 1] if measured.distorted in order else None
        )
        end = "the loss" if following is None else f"the output of '{paths[following]}'"
        found.append(
            f"A custom gradient between layer '{paths[measured.distorted]}' and {end} is not "
            "linear. "
            "Any loss scaling distorts it, because it sees scaled values. To clip, use the "
            "optimizer's `clipnorm` or `clipvalue`."
        )
    if measured.is_random:
        found.append("The model draws random numbers, so the errors may include that noise.")
    if measured.fallback_ops:
        found.append(
            f"These ops get no per-layer scale: {_some(measured.fallback_ops)}. Their gradients "
            "are as under stock Keras, and may underflow."
        )
    return found + _about_epsilon(model, measured, paths)


def _about_epsilon(
    model: keras.Model, measured: Measurements, paths: dict[keras.Layer, str]
) -> list[str]:
    inner = keras_optimizers.innermost(keras_models.compiled_with(model, "optimizer"))
    epsilon = _ADAM_EPSILON if inner is None else epsilon_of(inner)
    sizes = {
        x: math.sqrt(norm / size) for x, (_, norm, _, size) in measured.sums["one_scale"].items()
    }
    below_epsilon = {paths[layer]: size for layer, size in sizes.items() if 0 < size < epsilon}
    if not below_epsilon:
        return []
    smallest = min(below_epsilon.values())
    return [
        f"The gradients of {_some(list(below_epsilon))} are so small (down to {smallest:.0e}) that "
        f"{'Adam' if inner is None else type(inner).__name__}'s epsilon of {epsilon:g} swamps "
        f"them, in float32 too. Try `epsilon={max(smallest / 10, 1e-18):.0e}`."
    ]


def epsilon_of(optimizer: keras.Optimizer) -> float:
    """What Adam and its like add to the size of a gradient. 0 for the others."""
    return float(getattr(keras_optimizers.innermost(optimizer), "epsilon", 0))
