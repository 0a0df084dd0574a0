"""Notes the products that each layer runs, and sets them out as a table."""

from __future__ import annotations

import collections
import contextlib
import contextvars
import weakref
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple, final

import tensorflow as tf

from tf_mixed import scopes
from tf_mixed.compat import tf_graphs


class ProductRow(NamedTuple):
    op: str
    operands: str  # their shapes
    dtype: str
    backward: str  # the type of the products in its gradient
    reason: str  # why `autocast` leaves it as it is


@final
class Log:
    """One layer's products, from the latest call of a model in which it ran any."""

    def __init__(self) -> None:
        self.products: list[ProductRow] = []

    def add(self, product: ProductRow, place_in_loop: Hashable | None) -> None:
        """The body of an eager `tf.while_loop` counts once, as it does in a graph."""
        if (run := _RUN.get()) is None:
            return
        if (graph := tf_graphs.function_graph()) in (None, run.graph):
            run.products[self][place_in_loop or object()] = product
        else:
            _TRACED.setdefault(graph, []).append((self, product))


class _Run(NamedTuple):
    """One call of a model."""

    graph: tf.Graph | None
    products: dict[Log, dict[Hashable, ProductRow]]


_RUN = contextvars.ContextVar[_Run | None]("run", default=None)
# The products of each `tf.function` inside a model. They count whenever its trace is called.
_TRACED = weakref.WeakKeyDictionary[tf.Graph, list[tuple[Log, ProductRow]]]()


@contextlib.contextmanager
def within_call() -> Iterator[None]:
    """Goes around each layer's call. The logs are updated when the outermost has returned."""
    if _RUN.get() is not None:
        yield
        return
    run = _Run(tf_graphs.function_graph(), collections.defaultdict(dict))
    with scopes.assigned(_RUN, run):
        yield
    for log, products in run.products.items():
        log.products = list(products.values())


def add_traced(graph: tf.Graph, place_in_loop: Hashable | None) -> bool:
    """Counts the products of a function that is called, and says whether any were noted."""
    for number, (log, product) in enumerate(traced := _TRACED.get(graph, [])):
        log.add(product, place_in_loop and (place_in_loop, number))
    return bool(traced)


def shapes(op_type: str, operands: Sequence[tf.Tensor]) -> str:
    """With "?" for the first axis of the data, which usually counts the examples."""
    first, second = (operand.shape for operand in operands)
    if not (first.rank and second.rank):
        return "?"
    is_batched = second.rank > 2 and "Conv" not in op_type and first[:1] == second[:1]
    if op_type.startswith("CudnnRNN"):  # Keras may put the time steps first
        return f"?x?x{first[-1] or '?'} by {second[0] or '?'} weights"
    known = ([None, *first[1:]], [None, *second[1:]] if is_batched else second)
    return " by ".join("x".join(str(n or "?") for n in shape) for shape in known)


class _Table(str):
    """Text that a notebook shows as it is printed."""

    __repr__ = str.__str__


def table(rows: Sequence[tuple[str, ProductRow]]) -> str:
    """Each row is the name of a layer, and one of its products."""
    if not rows:
        return _Table("No product has run under `autocast` yet. Pass it a `sample`, or call it.")
    header = ("layer", "op", "operands", "forward", "backward", "why not autocast")
    texts = [header, *((layer, *product) for layer, product in rows)]
    cells = [[cell if cell.isprintable() else repr(cell) for cell in row] for row in texts]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]
    return _Table("\n".join([*lines, _total([product for _, product in rows])]))


def _total(products: Sequence[ProductRow]) -> str:
    counts = collections.Counter(product.dtype for product in products)
    del counts["float32"]
    main = "bfloat16" if counts["bfloat16"] > counts["float16"] else "float16"
    parts = [f"{counts.pop(main, 0)} of {len(products)} products run in {main}"]
    parts += [f"{count} in {dtype}" for dtype, count in counts.items()]
    return (
        f"{', '.join(parts)}. All other ops {'keep their types' if counts else 'run in float32'}."
    )
