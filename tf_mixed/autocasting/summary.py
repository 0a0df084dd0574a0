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
from tf_mixed.autocasting import decisions, opaque
from tf_mixed.autocasting.decisions import Decision, LayerSetting
from tf_mixed.compare import layer_names
from tf_mixed.compat import tf_graphs


@final
class ProductLog:
    """One layer's products, from the latest call of a model in which it ran any."""

    def __init__(self) -> None:
        self.decisions: list[Decision] = []
        self.latest_call: opaque.ModelCall | None = None  # of the outermost layer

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
        for log, found in run.decisions.items():
            log.decisions, log.latest_call = list(found.values()) or log.decisions, call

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


def of(model: keras.Layer, marks: Mapping[keras.Layer, tuple[LayerSetting, ProductLog]]) -> str:
    found, remark = dict[int, opaque.Found](), ""
    for call in dict.fromkeys(log.latest_call for _, log in marks.values() if log.latest_call):
        try:
            found |= call.products()
        except Exception as error:  # a model that ran eagerly need not run as a graph
            cause = f"its call cannot be traced again ({type(error).__name__})"
            remark = f" Fused and sparse products are not listed, because {cause}."
    rows = []
    for layer, path in layer_names.paths_with_model(model).items():
        if layer in marks:
            setting, log = marks[layer]
            others = (decisions.unchanged(*x, setting.reason) for x in found.get(id(layer), ()))
            rows += [(path, decision) for decision in (*log.decisions, *others)]
    return _Table(_table(rows) + remark)


def _table(rows: Sequence[tuple[str, Decision]]) -> str:
    """Each row is the name of a layer, and one of its products."""
    if not rows:
        return "No product has run under `autocast` yet. Pass it a `sample`, or call it."
    header = ("layer", "op", "operands", "forward", "backward", "why not autocast")
    texts = [header, *((layer, *product) for layer, product in rows)]
    cells = [[cell if cell.isprintable() else repr(cell) for cell in row] for row in texts]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]
    return "\n".join([*lines, _total([product for _, product in rows])])


def _total(products: Sequence[Decision]) -> str:
    counts = collections.Counter(product.dtype for product in products)
    del counts["float32"]
    main = "bfloat16" if counts["bfloat16"] > counts["float16"] else "float16"
    parts = [f"{counts.pop(main, 0)} of {len(products)} products run in {main}"]
    parts += [f"{count} in {dtype}" for dtype, count in counts.items()]
    return (
        f"{', '.join(parts)}. All other ops {'keep their types' if counts else 'run in float32'}."
    )
