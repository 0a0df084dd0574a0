"""Decides which gradients are narrow, where the sites stand, and what is measured."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import tensorflow as tf

from tf_mixed.graph import op_types
from tf_mixed.optimizers.per_layer.backward.trace import Body, Node, Role, Value

# XLA stores the input of these ops, and float32 would double its bytes.
_POOLING = frozenset("AvgPool3DGrad AvgPoolGrad MaxPool3DGrad MaxPoolGrad MaxPoolGradV2".split())
# A narrow gradient stays narrow through these.
_MOVES = (op_types.LAYOUT | _POOLING) | frozenset(
    """BatchToSpaceND BroadcastTo GatherNd GatherV2 MatrixBandPart Neg Pad Relu6Grad ReluGrad
    ReverseSequence ReverseV2 Roll Select SelectV2 Slice SpaceToBatchND Split SplitV StridedSlice
    StridedSliceGrad Tile Unpack""".split()
)
_MASKS = frozenset({"MulNoNan", "Relu6Grad", "ReluGrad", "Select", "SelectV2"})
# A float32 residual stream collects a site per block. The bound keeps tracing linear in depth.
_MOST_SOURCES = 8


class Origin(NamedTuple):
    """The sites that a gradient comes from, by their numbers."""

    sources: frozenset[int] = frozenset()  # the nearest on each path
    roots: frozenset[int] = frozenset()  # the first on each path

    @classmethod
    def of(cls, origins: Sequence[Origin]) -> Origin:
        unions = (frozenset[int]().union(*sets) for sets in zip(*origins, strict=True))
        return cls(*(frozenset(sorted(sites)[-_MOST_SOURCES:]) for sites in unions))


class Site(NamedTuple):
    number: int
    column: int  # that of the nearest result
    origin: Origin
    follows_cast: bool  # the tape cast this gradient to float16 since the last site


@dataclass
class Plan:
    """The plan for one body. Its blocks have plans of their own."""

    body: Body
    measures_all: bool  # the output of every product is measured, so no blame needs a guess
    sites: list[Site] = field(default_factory=list)
    site_after: dict[Value, Site] = field(default_factory=dict)
    # Only under "approx_range": a site that serves this one product.
    site_before: dict[Node, Site] = field(default_factory=dict)
    shared: dict[Value, int] = field(default_factory=dict)  # narrowed at an earlier site's scale
    narrow: set[Node] = field(default_factory=set)  # the nodes that run on a narrow gradient
    measured_products: dict[Value, int] = field(default_factory=dict)  # each with its site
    measured_outputs: dict[Value, Origin] = field(default_factory=dict)  # the body's wide results
    measured_sums: dict[Value, int] = field(default_factory=dict)  # in place of a product's output
    # With unknown ops, the outer scale must follow stock's, so these are measured against it too.
    measured_at_outer_scale: set[Value] = field(default_factory=set)
    feeders: dict[int, int] = field(default_factory=dict)  # column -> the site that feeds it
    blocks: dict[Node, list[Plan]] = field(default_factory=dict)

    def with_blocks(self) -> list[Plan]:
        """This plan, and then those of its blocks at any depth."""
        inner = (part for parts in self.blocks.values() for part in parts)
        return [self, *(nested for part in inner for nested in part.with_blocks())]


def plan(body: Body, columns: Sequence[int], before_products: bool) -> Plan:
    """Plans the whole pass. `columns` holds the column of the state of each of its outputs."""
    results = {
        value: _Downstream(0, column) for value, column in zip(body.outputs, columns, strict=True)
    }
    return _Planner(body, results, before_products, bool(unknown_nodes(body)), nested=False).plan


def unknown_nodes(body: Body) -> list[Node]:
    """The nodes that may not be linear. They can hide an overflow, as a clip does."""
    unknown = (Role.OPAQUE, Role.KEPT)
    return [node for node in body.all_nodes() if node.role in unknown and node.gradient_inputs]


def falls_back(node: Node) -> bool:
    """Whether an unknown node hands on a float16 gradient, which then has the outer scale alone."""
    users = (op for v in node.outputs if v.is_float16 for op in v.tensor.consumers())
    # `tf.recompute_grad` only tests one, to order its work.
    return node.role is Role.OPAQUE and any(t.dtype != tf.bool for op in users for t in op.outputs)


def is_product(node: Node) -> bool:
    """Whether a node multiplies a float16 gradient by a matrix or a filter."""
    return (
        node.role is Role.LINEAR
        and node.op.type in op_types.PRODUCTS
        and node.inputs[node.positions[0]].is_float16
    )


def _moves(node: Node, kinds: frozenset[str]) -> bool:
    op = node.op
    # The gradient of a broadcast is a sum, even where nothing was broadcast.
    size = op.type == "Sum" and op.inputs[0].shape.num_elements()
    kind = "Reshape" if size and size == op.outputs[0].shape.num_elements() else op.type
    return kind in kinds and len(node.positions) == 1 and node.outputs[0].is_float16


def _can_drop(node: Node) -> bool:
    return node.op.type in _MASKS or node.role is not Role.LINEAR


class _Downstream(NamedTuple):
    """What lies between a gradient and the results."""

    distance: int
    column: int  # of the nearest result
    feeds_product: bool = False  # a product takes it as it is
    pooled: bool = False
    has_later_product: bool = False  # some product follows
    masked: bool = False  # some of its entries may be dropped before any product
    nonfinal_products: int = 0  # how many of the products that take it have products after them

    def merged(self, other: _Downstream) -> _Downstream:
        return _Downstream(
            *min(self[:2], other[:2]),
            self.feeds_product or other.feeds_product,
            self.pooled or other.pooled,
            self.has_later_product or other.has_later_product,
            self.masked or other.masked,
            self.nonfinal_products + other.nonfinal_products,
        )


class _Upstream(NamedTuple):
    """The form of a gradient, and where it comes from."""

    origin: Origin = Origin()
    site: int | None = None  # of a narrow gradient
    passed_product: bool = False  # it is narrow, and passed a product or a sum since its site
    joined: bool = False  # it is a sum of gradients from different sites
    cast: bool = False
    latest: int = -1  # the last site that chose a scale
    attention_products: int = 0  # the products of two activations since the last site
    enters_attention: bool = False  # it is about to enter one
    summed: int | None = None  # the site of a product, of whose output it is a plain sum


class _Planner:
    def __init__(
        self,
        body: Body,
        results: dict[Value, _Downstream],
        before_products: bool,
        has_unknown: bool,
        nested: bool,
    ) -> None:
        self.before_products, self.has_unknown, self.nested = before_products, has_unknown, nested
        self.plan = Plan(body, measures_all=has_unknown or nested)
        self.downstream = dict(results)
        self.upstream: dict[Value, _Upstream] = {}
        self.uses: Counter[Value] = Counter()
        for node in reversed(body.nodes):
            self._look_downstream(node)
        for value in body.inputs:
            self._after_value(value, _Upstream())
        for node in body.nodes:
            self._place(node)
        for value, downstream in results.items():
            self._finish(value, downstream)

    def _look_downstream(self, node: Node) -> None:
        outputs = [self.downstream[v] for v in node.outputs if v in self.downstream]
        if not outputs or node.role in (Role.KEPT, Role.PLAIN):
            return
        distance, column = min(downstream[:2] for downstream in outputs)
        first, product, passes = outputs[0], is_product(node), _moves(node, op_types.LAYOUT)
        has_later_product = bool(node.bodies) or any(d.has_later_product for d in outputs)
        passed_on = first.nonfinal_products if passes else 0
        found = _Downstream(
            distance + 1,
            column,
            feeds_product=product or (passes and first.feeds_product),
            pooled=_moves(node, _POOLING) or (passes and first.pooled),
            has_later_product=product or has_later_product,
            masked=not product and (_can_drop(node) or any(d.masked for d in outputs)),
            nonfinal_products=first.has_later_product if product else passed_on,
        )
        for value in node.gradient_inputs:
            earlier = self.downstream.get(value)
            self.downstream[value] = found.merged(earlier) if earlier else found
            self.uses[value] += 1

    def _place(self, node: Node) -> None:
        outputs = [v for v in node.outputs if v.is_gradient and v in self.downstream]
        if node.role is Role.BLOCK:
            self.plan.blocks[node] = [self._plan_inside(node, body) for body in node.bodies]
        if node.role in (Role.PLAIN, Role.KEPT):
            upstream = _Upstream()
        elif is_product(node) and outputs:
            upstream = self._multiply(node, self.downstream[outputs[0]])
        elif self._stays_narrow(node):
            self.plan.narrow.add(node)
            terms = [self.upstream[node.inputs[position]] for position in node.positions]
            upstream = terms[0]._replace(passed_product=terms[0].passed_product or len(terms) > 1)
        else:
            upstream = self._widen(node)
            if self.has_unknown and node.role is Role.LINEAR and node.op.type not in _MOVES:
                # Stock does not back off for an overflow that is dropped.
                self.plan.measured_at_outer_scale.update(
                    v for v in outputs if v.is_float16 and not self.downstream[v].masked
                )
        for value in outputs:
            self._after_value(value, upstream)

    def _stays_narrow(self, node: Node) -> bool:
        if node.role is not Role.LINEAR:
            return False
        sites = {self.upstream.get(node.inputs[i], _Upstream()).site for i in node.positions}
        # XLA would read all the terms of a wide sum again in each of its consumers.
        is_sum = node.op.type == "AddN" and node.outputs[0].is_float16
        # A cast to float32 is put off, so that the finite check reads half the bytes.
        is_cast = node.op.type == "Cast" and node.outputs[0].tensor.dtype.name == "float32"
        stays = is_cast or _moves(node, _MOVES) or (is_sum and not self.plan.measures_all)
        return stays and len(sites) == 1 and None not in sites

    def _multiply(self, node: Node, downstream: _Downstream) -> _Upstream:
        given = node.inputs[node.positions[0]]
        upstream = self.upstream[given]
        if self.before_products and downstream.has_later_product:
            self.plan.site_before[node], upstream = self._site(downstream, upstream, idle=False)
        self.plan.narrow.add(node)
        of_activations = self.downstream[given].nonfinal_products > 1 or upstream.enters_attention
        attention_products = upstream.attention_products + 1 if of_activations else 0
        return upstream._replace(
            passed_product=True, attention_products=attention_products, enters_attention=False
        )

    def _widen(self, node: Node) -> _Upstream:
        if (site := self._summed_site(node)) is not None:
            upstream = self.upstream[node.inputs[0]]
            return _Upstream(upstream.origin, latest=upstream.latest, summed=site)
        inputs = [self._note_widening(value) for value in node.gradient_inputs]
        latest = {upstream.latest for upstream in inputs}
        narrows = node.op.type == "Cast" and node.outputs[0].is_float16
        return _Upstream(
            Origin.of([upstream.origin for upstream in inputs]),
            joined=len(latest) > 1 or any(upstream.joined for upstream in inputs),
            cast=narrows or any(upstream.cast for upstream in inputs),
            latest=max(latest),
            attention_products=max(upstream.attention_products for upstream in inputs),
        )

    def _summed_site(self, node: Node) -> int | None:
        """The site of a per-example weight gradient that `node` sums. The sum is then measured."""
        upstream = self.upstream.get(node.inputs[0], _Upstream())
        if self.plan.measures_all or node.role is not Role.LINEAR:
            return None
        if node.op.type == "Sum" and upstream.passed_product:
            return None if self.downstream[node.inputs[0]].has_later_product else upstream.site
        return upstream.summed if node.op.type in {*op_types.LAYOUT, "Cast", "Sum"} else None

    def _after_value(self, value: Value, upstream: _Upstream) -> None:
        self.upstream[value] = upstream
        downstream = self.downstream.get(value)
        if downstream is None or not (value.is_gradient and value.is_float16):
            return
        # A residual stream lives from one block to the next, so it is stored.
        is_reused_sum = upstream.joined and self.uses[value] > 1
        is_stream = is_reused_sum and downstream.has_later_product and not self.nested
        if upstream.site is None:
            needs_site = downstream.feeds_product or downstream.pooled or is_stream
        else:
            needs_site = downstream.feeds_product and upstream.passed_product
        if needs_site and self._is_in_attention(upstream, downstream):
            (site,) = upstream.origin.sources
            if self._note_widening(value).site is None:
                self.plan.shared[value] = site
            enters_attention = downstream.nonfinal_products > 1
            self.upstream[value] = upstream._replace(
                site=site, passed_product=False, enters_attention=enters_attention
            )
        elif needs_site:
            self._note_widening(value)
            idle = self.before_products and not upstream.cast
            self.plan.site_after[value], self.upstream[value] = self._site(
                downstream, upstream, idle
            )

    def _is_in_attention(self, upstream: _Upstream, downstream: _Downstream) -> bool:
        """Attention's four products share one site: to measure its scores would cost too much."""
        if self.before_products or self.plan.measures_all or upstream.joined:
            return False
        products = upstream.attention_products + (downstream.nonfinal_products > 1)
        return 0 < products <= 2 and len(upstream.origin.sources) == 1

    def _site(
        self, downstream: _Downstream, upstream: _Upstream, idle: bool
    ) -> tuple[Site, _Upstream]:
        """An idle site, under the paper's rule, only passes on the scale that it is given."""
        number = len(self.plan.sites)
        self.plan.sites.append(Site(number, downstream.column, upstream.origin, upstream.cast))
        origin = Origin(frozenset({number}), upstream.origin.roots or frozenset({number}))
        latest = upstream.latest if idle else number
        return self.plan.sites[-1], _Upstream(origin, site=number, latest=latest)

    def _note_widening(self, value: Value) -> _Upstream:
        upstream = self.upstream.get(value, _Upstream())
        if not upstream.passed_product:
            return upstream
        # If another site follows, an overflow shows there, so save the read that measuring costs.
        if self.plan.measures_all or not self.downstream[value].has_later_product:
            assert upstream.site is not None
            self.plan.measured_products[value] = upstream.site
        return upstream

    def _finish(self, value: Value, downstream: _Downstream) -> None:
        upstream = self.upstream.get(value, _Upstream())
        if upstream.passed_product and upstream.site is not None:
            self.plan.measured_products[value] = upstream.site
        elif upstream.summed is not None:
            self.plan.measured_sums[value] = upstream.summed
        elif upstream.origin.sources and not (self.nested or value.is_list):
            self.plan.measured_outputs[value] = upstream.origin
        if upstream.latest >= 0:
            self.plan.feeders[downstream.column] = upstream.latest

    def _plan_inside(self, node: Node, body: Body) -> Plan:
        known = [self.downstream.get(value) for value in node.outputs]
        nearest = min((downstream[:2] for downstream in known if downstream), default=(0, 0))
        # A loop carries a gradient to its next trip, even if nothing reads the last one.
        carried = _Downstream(nearest[0] + len(body.nodes), nearest[1], has_later_product=True)
        results = {
            value: _Downstream(*d[:2], has_later_product=d.has_later_product) if d else carried
            for value, d in zip(body.outputs, known, strict=False)
        }
        return _Planner(body, results, self.before_products, self.has_unknown, nested=True).plan
