"""Puts the results of a check into words."""

from __future__ import annotations

import collections
import re
from collections.abc import Sequence

import keras

from tf_mixed.autocasting.check.search import Fault
from tf_mixed.autocasting.decisions import ProductId
from tf_mixed.compare import layer_names, sampling

_MOST_NAMES = 8


def of_faults(model: keras.Layer, faults: Sequence[Fault]) -> str:
    """Empty if there are none."""
    sentences = ["`autocast` has compared the model with float32."]
    for fault in faults:
        sentences.append(cause(model, fault))
        if count := len(fault.products):
            subject = "That product runs" if count == 1 else f"Those {count} products run"
            sentences.append(
                f"{subject} in float32 from now on, and the error is then {fault.remaining:.2%}."
            )
    sentences.append(next(filter(None, map(about_tf32, faults)), ""))
    return " ".join(sentences).strip() if faults else ""


def of_failure(reason: str) -> str:
    return (
        f"`autocast` could not compare the model with float32 ({reason}), so the model runs in "
        "float32 from now on. The comparison needs a model that runs in a `tf.function` and gives "
        "the same results twice. To use float16 without it, pass `check=False`."
    )


def of_error(error: Exception) -> str:
    text = re.sub(r"\x1b\[\d+m", "", str(error))  # Keras sets parts in bold
    return f"{type(error).__name__}: {' '.join(text.split())[:200]}"


def cause(model: keras.Layer, fault: Fault) -> str:
    """A sentence about the fault."""
    what = fault.what[0].upper() + fault.what[1:]
    if fault.error < sampling.NOT_FINITE:
        text = f"{what} is {fault.error:.1%} off float32's"
    else:
        text = f"{what} is far from float32's, or not finite"
    because = f", because of the rounding in {_names(model, fault.products)}"
    return f"{text}{because if fault.products else ''}."


def about_tf32(fault: Fault) -> str:
    if not fault.with_tf32:
        return ""
    return (
        "This card runs float32 products in TF32, which has no more digits than float16, and that "
        f"leaves an error of {fault.with_tf32:.1%}. Turn it off before the model first runs, "
        "with `tf.config.experimental.enable_tensor_float_32_execution(False)`."
    )


def _names(model: keras.Layer, products: dict[ProductId, str]) -> str:
    paths = layer_names.paths_with_model(model)
    by_layer: dict[keras.Layer, list[str]] = collections.defaultdict(list)
    for (layer, number, and_later), op in products.items():
        text = f"{op} {number + 1}" if number else op
        by_layer[layer].append(f"{text} and those after it" if and_later else text)
    texts = [f"{paths.get(x, x.name)!r} ({', '.join(ops)})" for x, ops in by_layer.items()]
    more = len(texts) - _MOST_NAMES
    return ", ".join(texts[:_MOST_NAMES]) + (f" and {more} more layers" if more > 0 else "")
