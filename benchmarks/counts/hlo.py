"""Counts what an optimized XLA program does, from its text."""

from __future__ import annotations

import math
import re
from typing import Any, NamedTuple

_COMPUTATION = re.compile(r"^(ENTRY )?%?([\w.\-]+) .*\{\n((?:.+\n)*?)\}", re.MULTILINE)
_INSTRUCTION = re.compile(
    r"\s*(?:ROOT )?%?(?P<name>[\w.\-]+) = (?P<shape>.*?) (?P<op>[a-z][a-z\-]*)"
    r"\((?P<operands>.*?)\)(?P<attributes>,.*|$)"
)
_ARRAY = re.compile(r"\b(?:pred|([a-z]+)(\d+)\w*)\[([\d,]*)\]")
_NAME = re.compile(r"%([\w.\-]+)")
_PRODUCT = re.compile(r"__cudnn|__cublas|gemm_fusion")
_NO_KERNEL = {"bitcast", "constant", "get-tuple-element", "parameter", "tuple"}
_WAITS = {"call": 0, "conditional": 1, "while": 1}


class Cost(NamedTuple):
    bytes: int = 0  # the operands and results of each kernel, as if there were no cache
    kernels: int = 0
    waits: int = 0  # how often the host must read a predicate before it can go on

    def plus(self, other: Cost) -> Cost:
        return Cost(*(mine + theirs for mine, theirs in zip(self, other, strict=True)))


def cost(text: str) -> Cost:
    """A loop counts as one trip, and a conditional as the branch that moves the most bytes.

    A branch with a product does not count. It is the float32 fallback of `autocast`.
    """
    found = _COMPUTATION.findall(text)
    bodies = {name: body for _, name, body in found}

    def of(computation: str) -> Cost:
        total, sizes = Cost(), {}
        for line in filter(None, map(_INSTRUCTION.match, bodies[computation].splitlines())):
            size = sizes[line["name"]] = _bytes_of(line["shape"])
            if line["op"] in _WAITS:
                called = [name for name in _NAME.findall(line["attributes"]) if name in bodies]
                taken = [name for name in called if not _PRODUCT.search(bodies[name])] or called
                total = total.plus(max(map(of, taken))).plus(Cost(waits=_WAITS[line["op"]]))
            elif line["op"] not in _NO_KERNEL:
                read = sum(sizes[name] for name in _NAME.findall(line["operands"]))
                total = total.plus(Cost(read + size, kernels=1))
        return total

    return of(next(name for is_entry, name, _ in found if is_entry))


def without_copies(stablehlo: str) -> str:
    """TensorFlow leaves in one op that is not StableHLO. A conversion to the same type will do."""
    return stablehlo.replace("= mhlo.copy ", "= stablehlo.convert ")


def _bytes_of(shape: str) -> int:
    return sum(
        math.prod(int(length) for length in lengths.split(",") if length) * int(bits or 8) // 8
        for kind, bits, lengths in _ARRAY.findall(shape)
        if bits != "8" or "," in lengths  # a vector of bytes is the workspace of cuDNN or cuBLAS
    )


def bytes_held(memory: Any) -> int:
    """All that a compiled program needs, from its memory statistics."""
    held = memory.argument_size_in_bytes + memory.output_size_in_bytes + memory.temp_size_in_bytes
    return int(held - memory.alias_size_in_bytes)
