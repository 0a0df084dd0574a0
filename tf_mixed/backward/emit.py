"""Writes the scaled copy of a planned backward pass into the current graph."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import tensorflow as tf

from tf_mixed import finite, floats, internals
from tf_mixed.backward import blame, products
from tf_mixed.backward.plan import Plan, Site, Watch
from tf_mixed.backward.trace import Node, Role, Value
from tf_mixed.rules.layers import LayerObservation, LayerRule, LayerState, Product, SiteView

# Leaves room for the outer scale within float32's range.
_SCALE_LIMIT = 2.0**94


class Scaled(NamedTuple):
    """`tensor` is the tape's tensor times `scale`, a power of two. None stands for 1."""

    tensor: tf.Tensor
    scale: tf.Tensor | None = None


class Controls(NamedTuple):
    """What steers the sites in one step."""

    rule: LayerRule
    state: LayerState
    outer_scale: tf.Tensor
    refresh: tf.Tensor | None  # whether to measure in this step; None for always


class Emitted(NamedTuple):
    results: list[Scaled]
    seen: LayerObservation
    # Whether an overflow at a layer's scale reached an op that may have hidden it, as a clip would.
    spoiled: tf.Tensor | None


def emit(plan: Plan, controls: Controls) -> Emitted:
    emitter = _Emitter(plan, controls)
    for node in plan.nodes:
        emitter.visit(node)
    peak = blame.peaks_by_slot(emitter.measurements, plan.sites, len(emitter.levels))
    spoiled = None
    if emitter.exits:
        reached = ~finite.conjunction(emitter.exits)
        spoiled = reached & controls.rule.can_cure(controls.state, peak)
    return Emitted([emitter.current(v) for v in plan.results], emitter.observation(peak), spoiled)


class _Emitter:
    def __init__(self, plan: Plan, controls: Controls) -> None:
        self.plan, self.controls = plan, controls
        self.one = tf.constant(1.0)
        # 1.5 keeps an inexact exp from landing in the binade below.
        levels = 1.5 * tf.exp(tf.floor(controls.state.target) * math.log(2))
        self.levels = tf.unstack(floats.floor_to_power_of_two(levels))
        self.values: dict[Value, Scaled] = {}
        self.copies: dict[Node, tf.Operation] = {}
        self.measurements: list[blame.Measurement] = []
        self.site_scales: list[tf.Tensor] = []
        self.site_inputs: list[tf.Tensor] = []
        self.exits: list[tf.Tensor] = []

    def current(self, value: Value) -> Scaled:
        return self.values.get(value) or Scaled(value.tensor)

    def visit(self, node: Node) -> None:
        changed = any(value in self.values for value in node.inputs) or any(
            control in self.copies for control in node.controls
        )
        if node in self.plan.postponed:
            self.values[node.outputs[0]] = self.current(node.inputs[0])
        elif node.slots and node.inputs[node.slots[0]].node in self.plan.postponed:
            self.values[node.outputs[0]] = self._masked_then_narrowed(node)
        elif node.role is not Role.KEPT and (changed or node.inlined or node in self.plan.before):
            inputs, scale = self._inputs(node)
            self.copies[node] = copy = self._copy(node, inputs)
            for value, tensor in zip(node.outputs, copy.outputs, strict=True):
                self.values[value] = Scaled(tensor, scale if value.is_gradient else None)
        for value in node.outputs:
            if value in self.plan.after:
                self.values[value] = self._site(self.plan.after[value], self.current(value))
            elif value in self.plan.watches:
                watch = self.plan.watches[value]
                magnitude = _exact_magnitude(self.current(value).tensor, watch.limits_size)
                self.measurements.append(blame.Measurement(magnitude, watch))
            if value in self.plan.exits:
                self.exits.append(finite.is_all_finite(self.current(value).tensor))

    def _masked_then_narrowed(self, mask: Node) -> Scaled:
        inputs, (slot,) = [self.current(value).tensor for value in mask.inputs], mask.slots
        wide, scale = self.current(mask.inputs[slot])
        inputs[slot] = tf.ones_like(wide, tf.float16)
        self.copies[mask] = passes = self._copy(mask, inputs)
        masked = tf.where(passes.outputs[0] > 0, wide, tf.zeros([], wide.dtype))
        scaled = self._site(self.plan.before[mask], Scaled(masked, scale))
        return scaled._replace(tensor=tf.cast(scaled.tensor, tf.float16))

    def _inputs(self, node: Node) -> tuple[list[tf.Tensor], tf.Tensor | None]:
        """The inputs for the copy of `node`, and the scale that its outputs will carry."""
        inputs = [self.current(value).tensor for value in node.inputs]
        if node.role is Role.OPAQUE:
            return [self._at_scale(value, None) for value in node.inputs], None
        if node.role is Role.PLAIN:
            return inputs, None
        if node in self.plan.before:
            (slot,) = node.slots
            product = None if node.op.type == "Cast" else products.describe(node.op, inputs, slot)
            gradient = self.current(node.inputs[slot])
            inputs[slot], scale = self._site(self.plan.before[node], gradient, product)
            return inputs, scale
        scale = self._common_scale([self.current(node.inputs[slot]) for slot in node.slots])
        for slot in node.slots:
            inputs[slot] = self._at_scale(node.inputs[slot], scale)
        return inputs, scale

    def _copy(self, node: Node, inputs: Sequence[tf.Tensor]) -> tf.Operation:
        controls = [self.copies.get(c, c.op) if isinstance(c, Node) else c for c in node.controls]
        graph = internals.current_graph()
        return internals.copy_op(node.op, inputs, [op for op in controls if op.graph is graph])

    def _common_scale(self, branches: Sequence[Scaled]) -> tf.Tensor | None:
        if all(branch.scale is branches[0].scale for branch in branches):
            return branches[0].scale
        return self.controls.rule.common_scale(
            [(branch.tensor, self._or_one(branch.scale)) for branch in branches]
        )

    def _at_scale(self, value: Value, wanted: tf.Tensor | None) -> tf.Tensor:
        tensor, scale = self.current(value)
        if scale is wanted:
            return tensor
        if tensor.dtype == tf.variant:
            return self._list_at_scale(value, wanted)
        factor = self._or_one(wanted) / self._or_one(scale)
        return tf.cast(floats.times(tensor, factor), tensor.dtype)

    def _list_at_scale(self, value: Value, wanted: tf.Tensor | None) -> tf.Tensor:
        """A tensor list cannot be multiplied, so it is built again from rescaled parts."""
        node = value.node
        assert node is not None and node.role is Role.LINEAR, "other lists keep the outer scale"
        inputs = [self.current(given).tensor for given in node.inputs]
        for slot in node.slots:
            inputs[slot] = self._at_scale(node.inputs[slot], wanted)
        return self._copy(node, inputs).outputs[value.tensor.value_index]

    def _or_one(self, scale: tf.Tensor | None) -> tf.Tensor:
        return self.one if scale is None else scale

    def _site(self, site: Site, gradient: Scaled, product: Product | None = None) -> Scaled:
        tensor, scale = gradient.tensor, self._or_one(gradient.scale)
        rule, state, outer_scale, refresh = self.controls

        def measure() -> tuple[tf.Tensor, tf.Tensor]:
            # Trouble from outside enters at a site without sources, so there a NaN must be seen.
            peak = floats.largest_magnitude(tensor) if site.sources else _exact_magnitude(tensor)
            factor = rule.factor(SiteView(tensor, peak, scale, self.levels[site.slot], product))
            # A mask further on may drop an infinity. The other entries must survive until then.
            return tf.where(peak < math.inf, factor, self.one), peak

        def reuse() -> tuple[tf.Tensor, tf.Tensor]:
            stored = state.scale[site.slot] / outer_scale * rule.reuse_margin
            return stored / scale, tf.zeros([])

        # A slot stores the scale of the site that feeds its variable. Other sites always measure.
        if refresh is not None and self.plan.feeders.get(site.slot) == site.number:
            factor, peak = tf.cond(refresh, measure, reuse)
        else:
            factor, peak = measure()

        half = tensor.dtype == tf.float16
        low, high = (2.0**-14, 2.0**15) if half else (floats.SMALLEST_SCALE, floats.LARGEST_SCALE)
        factor = floats.floor_to_power_of_two(tf.minimum(tf.maximum(factor, low), high))
        new_scale = tf.minimum(tf.maximum(scale * factor, 1 / _SCALE_LIMIT), _SCALE_LIMIT)
        factor = new_scale / scale

        self.measurements.append(blame.Measurement(peak, Watch(site.sources, half), site.number))
        self.site_scales.append(new_scale)
        self.site_inputs.append(peak)
        return Scaled(tensor * tf.cast(factor, tensor.dtype), new_scale)

    def observation(self, peak: tf.Tensor) -> LayerObservation:
        slots = len(self.levels)
        _, _, outer_scale, refresh = self.controls
        # A site that saw only zeros has no meaningful scale. The last entry stands for no site.
        inputs = tf.stack([*self.site_inputs, self.one])
        scales = tf.stack([*self.site_scales, self.one]) * outer_scale
        inverse = tf.where((inputs > 0) & (inputs < math.inf), 1 / scales, 0.0)
        feeders = [self.plan.feeders.get(slot, len(self.plan.sites)) for slot in range(slots)]
        seen = LayerObservation(peak, tf.gather(inverse, feeders))
        if refresh is None:
            return seen
        return LayerObservation(*(tf.where(refresh, vector, 0.0) for vector in seen))


def _exact_magnitude(tensor: tf.Tensor, with_size: bool = True) -> tf.Tensor:
    peak = floats.largest_magnitude(tensor) if with_size else tf.zeros([])
    return tf.where(finite.is_all_finite(tensor) | tf.math.is_inf(peak), peak, math.nan)
