"""Notes the products that each layer runs, and sets them out as a table."""

from __future__ import annotations

import collections
import contextlib
import contextvars
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple, final

import tensorflow as tf

from tf_mixed import internals


class Product(NamedTuple):
    op: str
    operands: str  # their shapes
    dtype: str
    backward: str  # the type of the products in its gradient
    reason: str  # why `autocast` leaves it as it is


@final
class Log:
    """One layer's products, from the latest call of a model in which it ran as many as ever.

    A call that shows fewer may have reused the trace of a `tf.function`.
    """

    def __init__(self) -> None:
        self.products: list[Product] = []

    def add(self, product: Product, place_in_loop: Hashable | None) -> None:
        """The body of an eager `tf.while_loop` counts once, as it does in a graph."""
        # Keras traces a layer once more to build it.
        if (run := _RUN.get()) is not None and not internals.in_symbolic_scope():
            run[self][place_in_loop or object()] = product


_RUN = contextvars.ContextVar[dict[Log, dict[Hashable, Product]] | None]("run", default=None)


@contextlib.contextmanager
def within_call() -> Iterator[None]:
    """Goes around each layer's call. The logs are updated when the outermost has returned."""
    if _RUN.get() is not None:
        yield
        return
    run: dict[Log, dict[Hashable, Product]] = collections.defaultdict(dict)
    token = _RUN.set(run)
    try:
        yield
    finally:
        _RUN.reset(token)
    for log, products in run.items():
        if len(products) >= len(log.products):
            log.products = list(products.values())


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


def table(rows: Sequence[tuple[str, Product]]) -> str:
    """Each row is the name of a layer, and one of its products."""
    if not rows:
        return _Table("No product has run under `autocast` yet. Pass it a `sample`, or call it.")
    header = ("layer", "op", "operands", "forward", "backward", "why not autocast")
    texts = [header, *((layer, *product) for layer, product in rows)]
    cells = [[cell if cell.isprintable() else repr(cell) for cell in row] for row in texts]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]
    return _Table("\n".join([*lines, _total([product for _, product in rows])]))


def _total(products: Sequence[Product]) -> str:
    counts = collections.Counter(product.dtype for product in products)
    del counts["float32"]
    main = "bfloat16" if counts["bfloat16"] > counts["float16"] else "float16"
    parts = [f"{counts.pop(main, 0)} of {len(products)} products run in {main}"]
    parts += [f"{count} in {dtype}" for dtype, count in counts.items()]
    return (
        f"{', '.join(parts)}. All other ops {'keep their types' if counts else 'run in float32'}."
    )
