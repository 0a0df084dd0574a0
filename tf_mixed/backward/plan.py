"""Decides where gradients get a new scale (sites) and where their size is checked (watches)."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import tensorflow as tf

from tf_mixed.backward import linearity
from tf_mixed.backward.trace import Node, Role, Trace, Value

# A gradient drifts from its target in these ops, so a long run of them gets a site.
_SHRINKING = frozenset({"Mul", "MulNoNan", "SigmoidGrad", "SoftplusGrad", "TanhGrad"})
_LONGEST_RUN = 8
# These can raise a float16 value by 2**24, more than any margin covers.
_DIVIDING = frozenset({"DivNoNan", "RealDiv", "RsqrtGrad", "SqrtGrad"})
_MASKS = frozenset({"Relu6Grad", "ReluGrad", "Select", "SelectV2"})
# A residual stream collects a site per block. The bound keeps tracing linear in depth.
_MOST_SOURCES = 8


class Site(NamedTuple):
    number: int
    slot: int
    sources: frozenset[int]  # the sites whose gradients arrive here


class Watch(NamedTuple):
    sources: frozenset[int]
    limits_size: bool  # False where only finiteness matters, as in float32


class _Ahead(NamedTuple):
    """What lies between a gradient and the results."""

    distance: int
    slot: int  # of the nearest result
    needs_range: bool = False  # a float16 product follows, with no cast between
    continues: bool = False  # some float16 product or cast to float16 follows

    def merged(self, other: _Ahead) -> _Ahead:
        return _Ahead(
            *min(self[:2], other[:2]),
            self.needs_range or other.needs_range,
            self.continues or other.continues,
        )


class _Behind(NamedTuple):
    """Where a gradient comes from."""

    sources: frozenset[int] = frozenset()  # the sites that answer for its overflow
    latest: int = -1  # the last site that it passed
    run: int = 0


@dataclass
class Plan:
    nodes: list[Node] = field(default_factory=list)
    results: list[Value] = field(default_factory=list)
    sites: list[Site] = field(default_factory=list)
    before: dict[Node, Site] = field(default_factory=dict)  # on a node's gradient input
    after: dict[Value, Site] = field(default_factory=dict)
    watches: dict[Value, Watch] = field(default_factory=dict)
    exits: set[Value] = field(default_factory=set)  # scaled inputs of opaque ops
    postponed: set[Node] = field(default_factory=set)  # casts whose site follows their mask
    feeders: dict[int, int] = field(default_factory=dict)  # slot -> the site that feeds it
    fallbacks: list[tf.Operation] = field(default_factory=list)  # float16 at the outer scale


def plan(trace: Trace, slots: Sequence[int], before_products: bool) -> Plan:
    """Plans the scaled pass. `slots` holds the state slot of each result."""
    return _Planner(trace, slots, before_products).plan


def is_narrowing(node: Node) -> bool:
    return node.op.type == "Cast" and node.outputs[0].is_float16 and not node.inputs[0].is_float16


def is_widening(node: Node) -> bool:
    return node.op.type == "Cast" and node.inputs[0].is_float16 and not node.outputs[0].is_float16


def _is_product(node: Node) -> bool:
    """Whether a node sums float16 terms, so that the size of its outputs is unknown."""
    if linearity.is_block(node.op):
        return linearity.computes_in_float16([node.op])
    kind = node.op.type
    return (kind in linearity.PRODUCTS or kind == "TensorListStack") and node.outputs[0].is_float16


class _Planner:
    def __init__(self, trace: Trace, slots: Sequence[int], before_products: bool) -> None:
        self.before_products = before_products
        self.plan = Plan(results=trace.results)
        self.ahead: dict[Value, _Ahead] = {}
        self.behind: dict[Value, _Behind] = {}
        self.consumers: dict[Value, list[Node]] = defaultdict(list)
        for result, slot in zip(trace.results, slots, strict=True):
            self._note_ahead(result, _Ahead(0, slot))
        self._look_ahead(trace)
        for node in self.plan.nodes:
            self._place(node)
        for result, slot in zip(trace.results, slots, strict=True):
            behind = self.behind.get(result, _Behind())
            self._watch(result, behind)
            if behind.latest >= 0:
                self.plan.feeders[slot] = behind.latest

    def _note_ahead(self, value: Value, ahead: _Ahead) -> None:
        self.ahead[value] = ahead.merged(self.ahead.get(value, ahead))

    def _look_ahead(self, trace: Trace) -> None:
        """Keeps the nodes that the results need, and notes what follows each gradient."""
        needed: set[object] = {value.node for value in trace.results}
        for node in reversed(trace.nodes):
            if node not in needed:
                continue
            self.plan.nodes.append(node)
            needed.update([value.node for value in node.inputs], node.controls)
            outputs = [self.ahead[v] for v in node.outputs if v.is_gradient and v in self.ahead]
            if not outputs or node.role is Role.KEPT:
                continue
            linear, product = node.role is Role.LINEAR, _is_product(node)
            distance, slot = min(ahead[:2] for ahead in outputs)
            range_passes = any(a.needs_range for a in outputs) and node.op.type != "Cast"
            continues = product or is_narrowing(node) or any(a.continues for a in outputs)
            ahead = _Ahead(distance + 1, slot, linear and (product or range_passes), continues)
            for value in node.gradient_inputs:
                self._note_ahead(value, ahead)
                self.consumers[value].append(node)
        self.plan.nodes.reverse()

    def _place(self, node: Node) -> None:
        outputs = [v for v in node.outputs if v.is_gradient and v in self.ahead]
        behind = _Behind()
        if node.role is Role.OPAQUE:
            for value in node.gradient_inputs:
                self._watch(value, self.behind.get(value, _Behind()))
                if outputs and (value in self.plan.watches or value in self.plan.after):
                    self.plan.exits.add(value)
            if outputs and linearity.computes_in_float16([node.op]):
                self.plan.fallbacks.append(node.op)
        elif node.role is Role.LINEAR and outputs:
            behind = self._entering(node, self.ahead[outputs[0]])
        for value in outputs:
            self.behind[value] = self._leaving(node, value, behind)

    def _entering(self, node: Node, ahead: _Ahead) -> _Behind:
        inputs = [self.behind.get(value, _Behind()) for value in node.gradient_inputs]
        behind = _Behind(
            frozenset().union(*(b.sources for b in inputs)),
            max(b.latest for b in inputs),
            max(b.run for b in inputs)
            + (node.op.type in _SHRINKING and node.outputs[0].is_float16),
        )
        paper_site = self.before_products and node.op.type in linearity.PRODUCTS
        if is_narrowing(node) and self._is_masked_next(node.outputs[0]):
            self.plan.postponed.add(node)
        elif (
            is_narrowing(node)
            or node.gradient_inputs[0].node in self.plan.postponed
            or (paper_site and node.outputs[0].is_float16 and ahead.continues)
        ):
            self.plan.before[node], behind = self._site(ahead, behind)
        elif is_widening(node) and not ahead.continues:
            self._watch(node.inputs[0], behind)
            behind = behind._replace(sources=frozenset())
        return behind

    def _is_masked_next(self, value: Value) -> bool:
        """Entries that a mask drops may be huge, as behind log(0 + 1e-12), and must not count."""
        consumers = self.consumers[value]
        return (
            len(consumers) == 1
            and self.ahead[value].distance > 0
            and consumers[0].op.type in _MASKS
            and len(consumers[0].slots) == 1
        )

    def _leaving(self, node: Node, value: Value, behind: _Behind) -> _Behind:
        ahead, crowded = self.ahead[value], len(behind.sources) > _MOST_SOURCES
        unknown_size = _is_product(node) or behind.latest < 0
        wants_site = crowded or behind.run > _LONGEST_RUN or (unknown_size and ahead.needs_range)
        if (
            self.before_products
            or node in self.plan.postponed
            or not value.tensor.dtype.is_floating
        ):
            return behind
        if value.is_float16 and wants_site:
            self.plan.after[value], behind = self._site(ahead, behind)
        elif linearity.is_block(node.op) and _is_product(node):
            # A float32 output of a block may be a sum of float16 weight gradients.
            self._watch(value, behind, limits_size=True)
        elif crowded:
            self._watch(value, behind)
            behind = behind._replace(sources=frozenset())
        elif value.is_float16 and node.op.type in _DIVIDING:
            self._watch(value, behind)
        return behind

    def _site(self, ahead: _Ahead, behind: _Behind) -> tuple[Site, _Behind]:
        site = Site(len(self.plan.sites), ahead.slot, behind.sources)
        self.plan.sites.append(site)
        return site, _Behind(frozenset({site.number}), site.number)

    def _watch(self, value: Value, behind: _Behind, limits_size: bool = False) -> None:
        # A site measures its value anyway.
        if behind.sources and value.tensor.dtype.is_floating and value not in self.plan.after:
            watch = Watch(behind.sources, limits_size or value.is_float16)
            self.plan.watches.setdefault(value, watch)
