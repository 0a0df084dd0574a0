"""Notes the products that each layer runs, and sets them out as a table."""

from __future__ import annotations

import collections
import contextlib
import contextvars
import weakref
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, final

import keras
import tensorflow as tf

from tf_mixed import scopes
from tf_mixed.autocasting import decisions, occasions, opaque, payoff
from tf_mixed.autocasting.decisions import Decision, LayerSetting
from tf_mixed.autocasting.occasions import Occasion
from tf_mixed.compare import layer_names
from tf_mixed.compat import keras_layers, tf_graphs
from tf_mixed.fit import guards

_OFF = (
    "`autocast` is off for this model. Call `tf_mixed.autocast(model)`, also on a model that was "
    "loaded or cloned."
)
_NOT_RUN = "No product has run under `autocast` yet. Pass it a `sample`, or call it."
_NONE = "The model has run no matrix product or convolution."


class _Entry(NamedTuple):
    """One layer's products in one call of a model."""

    decisions: list[Decision]
    call: opaque.ModelCall  # of the outermost layer
    occasion: Occasion | None
    traced: int  # a date

    def date(self) -> int:
        """Keras runs a trace again without a word to the layers, but its occasion knows."""
        return self.occasion.date if self.occasion else self.traced


@final
class ProductLog:
    """One layer's products, on each occasion from the latest call in which it ran any."""

    def __init__(self) -> None:
        self._entries: dict[Occasion | None, _Entry] = {}

    def latest(self) -> _Entry | None:
        return max(self._entries.values(), key=_Entry.date, default=None)

    @contextlib.contextmanager
    def within_call(
        self, layer: keras.Layer, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> Iterator[None]:
        """Goes around each layer's call. The logs are updated when the outermost has returned."""
        if (run := _RUN.get()) is not None:
            run.decisions.setdefault(self, {})
            yield
            return
        call = opaque.ModelCall(layer, args, kwargs)
        run = _Run(tf_graphs.function_graph(), {self: {}})
        with scopes.assigned(_RUN, run):
            yield
        occasion, date = occasions.current(), next(occasions.DATES)
        for log, found in run.decisions.items():
            entries = log._entries  # noqa: SLF001
            earlier = entries[occasion].decisions if occasion in entries else []
            entries[occasion] = _Entry(list(found.values()) or earlier, call, occasion, date)

    def next_place(self) -> Hashable:
        """Tells the next product from all others of the model, in every trace alike."""
        run = _RUN.get()
        return self, len(run.decisions.get(self, ())) if run else 0

    def add(self, decision: Decision, place_in_loop: Hashable | None) -> None:
        """The body of an eager `tf.while_loop` counts once, as it does in a graph."""
        if (run := _RUN.get()) is None:
            return
        if (graph := tf_graphs.function_graph()) in (None, run.graph):
            run.decisions.setdefault(self, {})[place_in_loop or object()] = decision
        else:
            _TRACED.setdefault(graph, []).append((self, decision))


class _Run(NamedTuple):
    """One call of a model."""

    graph: tf.Graph | None
    decisions: dict[ProductLog, dict[Hashable, Decision]]


_RUN = contextvars.ContextVar[_Run | None]("run", default=None)
# The products of each `tf.function` inside a model. They count whenever its trace is called.
_TRACED = weakref.WeakKeyDictionary[tf.Graph, list[tuple[ProductLog, Decision]]]()


def add_traced(graph: tf.Graph, place_in_loop: Hashable | None) -> bool:
    """Counts the products of a function that is called, and says whether any were noted."""
    for number, (log, decision) in enumerate(traced := _TRACED.get(graph, [])):
        log.add(decision, place_in_loop and (place_in_loop, number))
    return bool(traced)


class _Table(str):
    """Text that a notebook shows as it is printed."""

    __repr__ = str.__str__


Marks = Mapping[keras.Layer, tuple[LayerSetting, ProductLog]]


def of(model: keras.Layer, marks: Marks) -> str:
    rows, remark = _rows(model, marks)
    if not rows:
        is_on = any(setting.dtype != "float32" for setting, _ in marks.values())
        has_run = any(log.latest() for _, log in marks.values())
        return _Table(_OFF if not is_on else _NONE if has_run else _NOT_RUN)
    header = ("layer", "op", "operands", "forward", "backward", "why not autocast")
    texts = [header, *((layer, *product[:-1]) for layer, product in rows)]
    cells = [[cell if cell.isprintable() else repr(cell) for cell in row] for row in texts]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]
    products = [product for _, product in rows]
    is_plain = len({product.dtype for product in products} - {"float32"}) < 2
    others = f"All other ops {'run in float32' if is_plain else 'keep their types'}."
    sentences = (_count(products), others, _of_small(products, marks), remark)
    return _Table("\n".join([*lines, " ".join(filter(None, sentences))]))


def in_one_line(model: keras.Layer, marks: Marks) -> str:
    """It traces the model again only if that may have products which are in no log."""
    layers = keras_layers.all_layers(model)
    is_whole = all(x in marks or not x.weights for x in layers)
    if is_whole and not any(isinstance(x, keras.layers.RNN) for x in layers):
        entries = filter(None, (log.latest() for _, log in marks.values()))
        products, remark = [x for entry in entries for x in entry.decisions], ""
    else:
        rows, remark = _rows(model, marks)
        products = [product for _, product in rows]
    if not products:
        return _NONE
    if any(not product.reason for product in products):
        return f"{_count(products)} {remark}".strip()
    why = _of_small(products, marks) or "`tf_mixed.autocast_summary(model)` says why."
    return f"{_count(products)} {why}"


def _rows(model: keras.Layer, marks: Marks) -> tuple[list[tuple[str, Decision]], str]:
    """The name of a layer for each of its products, and a remark on any that are left out."""
    entries = {layer: entry for layer, (_, log) in marks.items() if (entry := log.latest())}
    inside = {part for layer in marks for part in keras_layers.all_layers(layer)}
    outside = [layer for layer in keras_layers.all_layers(model) if layer not in inside]
    found, remarks = dict[int, opaque.Found](), dict[str, None]()
    for call in dict.fromkeys(entry.call for entry in entries.values()):
        try:
            found |= call.products()
        except Exception as error:  # a model that ran eagerly need not run as a graph
            remarks[_not_listed("Fused and sparse products", error)] = None
    try:
        if outside and entries:
            occasion = max(entries.values(), key=_Entry.date).occasion
            is_training = occasion is not None and occasion.function == guards.TRAIN
            found |= opaque.products_of_others(model, outside, is_training)
    except Exception as error:
        remarks[_not_listed("Products outside `autocast`", error)] = None
    rows = []
    for layer, path in layer_names.paths_with_model(model).items():
        reason = marks[layer][0].reason if layer in marks else "its layer is outside `autocast`"
        own = entries[layer].decisions if layer in entries else []
        others = (decisions.unchanged(*x, reason) for x in found.get(id(layer), ()))
        rows += [(path, decision) for decision in (*own, *others)]
    return rows, " ".join(remarks)


def _not_listed(products: str, error: Exception) -> str:
    cause = f"its call cannot be traced again ({type(error).__name__})"
    return f"{products} are not listed, because {cause}."


def _count(products: Sequence[Decision]) -> str:
    counts = collections.Counter(product.dtype for product in products)
    del counts["float32"]
    main = "bfloat16" if counts["bfloat16"] > counts["float16"] else "float16"
    parts = [f"{counts.pop(main, 0)} of {len(products)} products run in {main}"]
    return ", ".join([*parts, *(f"{count} in {dtype}" for dtype, count in counts.items())]) + "."


def _of_small(products: Sequence[Decision], marks: Marks) -> str:
    """Says on which batches some are too small, and if no other is narrow, what would help."""
    reasons = [product.reason for product in products]
    if not (count := sum(reason.startswith(payoff.TOO_SMALL) for reason in reasons)):
        return ""
    entries = filter(None, (log.latest() for _, log in marks.values()))
    occasion = max(entries, key=_Entry.date).occasion
    subject = "Each is" if count == len(reasons) else "One is" if count == 1 else f"{count} are"
    text = f"{subject} too small to gain in {occasion or 'the latest call'}."
    if "" in reasons:
        return text
    xla = "`jit_compile=True`, " * (payoff.WITHOUT_XLA in reasons)
    return f'{text} Try {xla}larger batches or wider layers. `products="all"` forces float16.'
