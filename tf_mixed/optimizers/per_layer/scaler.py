"""The scaler that gives each layer a scale. `backward/` emits its pass, and `rules/` move it."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING, Any, NamedTuple, final

import keras
import tensorflow as tf

from tf_mixed import floats
from tf_mixed.compat import keras_optimizers, tf_tapes, tf_xla
from tf_mixed.graph import self_scaled
from tf_mixed.optimizers.gradients import Gradient, Gradients, values_of, with_values
from tf_mixed.optimizers.groups import LocalVariable
from tf_mixed.optimizers.outer_rule import OuterRule
from tf_mixed.optimizers.per_layer.backward import emit, plan, seeds, trace
from tf_mixed.optimizers.per_layer.rules import closed_loop
from tf_mixed.optimizers.per_layer.rules.layers import (
    OBSERVED_ROWS,
    LayerObservation,
    LayerState,
    SiteReport,
    Verdict,
)
from tf_mixed.optimizers.scaler import NAN_LOSS, LossObservation, NewVariable, Scaler
from tf_mixed.optimizers.update import UpdateOutcome

if TYPE_CHECKING:
    from tf_mixed.optimizers.adaptive import AdaptiveSettings

NO_LAYER_SCALES = "There are no per-layer scales"  # `diagnose` and the doctor look for these words


class PerLayerObservation(NamedTuple):
    loss: tf.Tensor
    layers: LayerObservation

    def of_sites(self) -> LayerObservation:
        """A NaN loss ruins the step whatever the scales, so no layer is then to blame."""
        is_nan = tf.equal(self.loss, NAN_LOSS)
        return LayerObservation.from_table(tf.where(is_nan, 0.0, self.layers.as_table()))


@dataclasses.dataclass
class _Columns:
    """Some columns of the state that `rules/layers.py` describes, and what was observed of them."""

    state: keras.Variable
    observed: LocalVariable


@final
class PerLayerScaler(Scaler):
    """Keeps a dynamic outer scale, and the state from which each site takes its own.

    Attributes:
        fallback_ops: The ops of the last traced pass that get their gradient at the outer scale.
    """

    settings: AdaptiveSettings

    def __init__(self, settings: AdaptiveSettings, new_variable: NewVariable) -> None:
        super().__init__(settings, new_variable)
        self.fallback_ops: tuple[str, ...] = ()
        self._inner: keras.Optimizer | None = None
        self._parts: list[_Columns] = []
        self._fed_columns: set[int] = set()  # those that a site feeds, in any traced pass
        with tf.init_scope():
            self._since_refresh = self.add_variable("steps_since_refresh", tf.constant(0, tf.int64))
            self._add_columns("shared_slot", 1)

    def build(self, inner: keras.Optimizer) -> None:
        self._inner = inner
        self._add_columns("variable_slots", len(keras_optimizers.known_variables(inner)))

    def scale_loss(self, loss: tf.Tensor) -> tf.Tensor:
        scaled = super().scale_loss(loss)
        return scaled if tf.executing_eagerly() or not self.demand.is_needed else seeds.mark(scaled)

    def unscale(self, raw: list[Any], sources: list[Any]) -> Gradients:
        """Replaces the tape's gradients by those of a second backward pass, which has sites."""
        gradients = super().unscale(raw, sources)
        scaled = [i for i, g in enumerate(gradients) if g and g.factor is not None]
        as_is = [g.tensor for g in gradients if g and g.factor is None]
        tensors = [values_of(raw[i]) for i in scaled]
        if not self.demand.is_needed or (graph := self._graph_to_rewrite(tensors)) is None:
            return gradients
        found = trace.trace(graph, tensors, as_is)
        if not self_scaled.computes_in_float16([node.op for node in found.body.nodes]):
            return gradients
        self._warn_of_side_effects(found)
        unknown = plan.unknown_nodes(found.body)
        self.fallback_ops = tuple(
            f"{node.op.name} ({node.op.type})" for node in unknown if plan.falls_back(node)
        )

        rule, columns = self.settings.layer_rule(), [self._column_of(sources[i]) for i in scaled]
        planned = plan.plan(found.body, columns, rule.scales_before_products)
        self._fed_columns.update(c for part in planned.with_blocks() for c in part.feeders)
        # Emit into the gradients' graph. It is not the current one if `apply` is in a `tf.cond`.
        with graph.as_default(), tf.name_scope("scaled"):
            outer, state = self.scale_to_undo(sources), self._state()
            chooser = rule.chooser(state, outer, self._is_refresh_step())
            results, (sites, inverse_fed_scale) = emit.emit(
                planned, chooser, found.wide_lists, state.scale.shape[0]
            )
        true = sites._replace(peak=sites.peak / outer, inverse_scale=sites.inverse_scale / outer)
        observed = LayerObservation(true, inverse_fed_scale / outer)
        for part, table in self._split(observed.as_table()):
            part.observed.assign_max(table)

        if unknown:  # to force a skip, make every gradient NaN
            outer = tf.where(self._may_be_distorted(sites, outer), float("nan"), outer)
        for i, (tensor, layer_scale, _) in zip(scaled, results, strict=True):
            factor = 1 / (outer if layer_scale is None else outer * layer_scale)
            gradients[i] = Gradient(with_values(raw[i], tensor), factor)
        return gradients

    def take_observation(self) -> PerLayerObservation | LossObservation:
        outer: LossObservation = super().take_observation()
        if not self.demand.is_needed:
            return outer
        table = tf.concat([part.observed.read_and_reset() for part in self._parts], axis=1)
        return PerLayerObservation(outer.loss, LayerObservation.from_table(table))

    def allows(self, observation: PerLayerObservation | LossObservation) -> tf.Tensor | bool:
        if isinstance(observation, LossObservation):
            return super().allows(observation)
        return ~self._verdict(observation.of_sites()).may_have_underflowed

    def update(
        self, observation: PerLayerObservation | LossObservation, outcome: UpdateOutcome
    ) -> None:
        if isinstance(observation, LossObservation):
            super().update(observation, outcome)
            return
        layers, rule = observation.of_sites(), self.settings.layer_rule()
        keeps_scale = self._verdict(layers).keeps_outer_scale
        if (refresh := self._is_refresh_step()) is not None:
            fed = tf.where(refresh, layers.inverse_fed_scale, 0.0)
            layers = layers._replace(inverse_fed_scale=fed)
        following = rule.next_state(self._state(), layers, self.outer_state(), outcome.applied)
        super().update(observation, outcome._replace(keeps_scale=keeps_scale))
        # A variable that no site feeds, such as a float32 head's, has the outer scale.
        has_site = [column in self._fed_columns for column in range(following.scale.shape[0])]
        if not all(has_site[1:]):
            scale = tf.where(has_site, following.scale, self.outer_scale())
            following = following._replace(scale=scale)
        for part, table in self._split(tf_xla.optimization_barrier(following.as_table())):
            part.state.assign(table)
        count = (tf.convert_to_tensor(self._since_refresh) + 1) % self.settings.refresh_interval
        self._since_refresh.assign(count * tf.cast(outcome.applied, tf.int64))

    def outer_rule(self) -> OuterRule:
        return self.settings.outer_rule()

    def layer_scales(self) -> dict[str, float]:
        if self._inner is None:
            return {}
        scales: dict[str, float] = {}
        variables = keras_optimizers.known_variables(self._inner)
        found = self._state().scale.numpy()[1:]
        if not self.demand.is_needed:
            found[:] = self.outer_scale()
        for variable, scale in zip(variables, found, strict=True):
            path = floats.name_of(variable)
            layer = path.rpartition("/")[0] or path
            scales[layer] = min(float(scale), scales.get(layer, float(scale)))
        return scales

    def _add_columns(self, name: str, count: int) -> None:
        first = [self.settings.initial_scale, closed_loop.FIRST_TARGET, closed_loop.FIRST_CEILING]
        state = self.add_variable(name, tf.tile(tf.constant(first)[:, None], [1, count]))
        self._parts.append(_Columns(state, self.add_local_variable(OBSERVED_ROWS, count)))

    def _split(self, table: tf.Tensor) -> list[tuple[_Columns, tf.Tensor]]:
        tables = tf.split(table, [part.state.shape[1] for part in self._parts], axis=1)
        return list(zip(self._parts, tables, strict=True))

    def _state(self) -> LayerState:
        return LayerState.from_table(tf.concat([p.state.value for p in self._parts], axis=1))

    def _column_of(self, source: Any) -> int:
        index = (
            None if self._inner is None else keras_optimizers.variable_index(self._inner, source)
        )
        return 0 if index is None else index + 1

    def _is_refresh_step(self) -> tf.Tensor | None:
        return None if self.settings.refresh_interval == 1 else tf.equal(self._since_refresh, 0)

    def _verdict(self, layers: LayerObservation) -> Verdict:
        return self.settings.layer_rule().verdict(self._state(), layers, self.outer_state())

    def _may_be_distorted(self, sites: SiteReport, outer: tf.Tensor) -> tf.Tensor:
        """Whether to skip a step that holds an op which is not known to be linear.

        Such an op may hide an overflow. It also sees gradients at the outer scale, so that must
        back off whenever a single scale would. Otherwise a clip would cut gradients that it leaves
        alone under stock Keras.
        """
        too_high = tf.reduce_max(sites.peak) > floats.FLOAT16_MAX
        can_fall = outer > self.outer_rule().min_scale
        return (too_high & can_fall) | tf.reduce_any(sites.overflow_gain > 0)

    def _graph_to_rewrite(self, tensors: list[tf.Tensor]) -> tf.Graph | None:
        graphs = (tensor.graph for tensor in tensors if tf.is_symbolic_tensor(tensor))
        graph = next((graph for graph in graphs if seeds.seeds_in(graph)), None)
        if tf.executing_eagerly():
            why = "the step runs eagerly. Use `tf.function`, or `run_eagerly=False`"
        elif graph is None:
            why = (
                "the gradients were computed in another function. Call `scale_loss`, "
                "`tape.gradient` and `apply` or `unscale_gradients` in one `tf.function`"
            )
        elif tf_tapes.is_recorded(tensors):
            return None  # an outer tape will differentiate these gradients, and knows only them
        else:
            return graph
        if self.has_scaled_a_loss and tensors:
            self.warn_once(f"{NO_LAYER_SCALES}, only one loss scale, because {why}.")
        return None

    def _warn_of_side_effects(self, found: trace.Trace) -> None:
        if not found.side_effects:
            return
        op = found.side_effects[-1]
        if op.type.startswith("CudnnRNN"):
            # It overwrites what the forward pass saved, and TensorFlow never drops the original.
            self.warn_once(
                f"{NO_LAYER_SCALES} from the loss back to '{op.name}', which is "
                "cuDNN's recurrent op. Those gradients are as under stock Keras. For a scale per "
                "time step, at a cost in speed, pass `use_cudnn=False` to the LSTM or GRU."
            )
        else:
            self.warn_once(
                f"{NO_LAYER_SCALES} from the loss back to '{op.name}' ({op.type}), "
                "because that op has a side effect. If it acts on finished gradients, call "
                "`unscale_gradients` before it and `apply_unscaled` after it.",
            )
