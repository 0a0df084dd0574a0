"""Fails first, and plainly, when a new TensorFlow or Keras takes an adapter's effect away."""

import ast
import contextlib
from functools import partial
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from tests.helpers import hub, tools
from tf_mixed import floats, scopes, sync_batch_norm
from tf_mixed.autocasting import gradients
from tf_mixed.autocasting.fusion import clusters
from tf_mixed.autocasting.products import (
    callers,
    calls,
    multiplying,
    stored_products,
)
from tf_mixed.autocasting.weights import adapters, quantized, widening
from tf_mixed.compare import eager, probe
from tf_mixed.compat import (
    keras_layers,
    keras_models,
    keras_optimizers,
    tf_functions,
    tf_graphs,
    tf_tapes,
    tf_traces,
    tf_xla,
)
from tf_mixed.diagnosis import advice, copying, layer_policies
from tf_mixed.fit import stages
from tf_mixed.graph import effects, walk
from tf_mixed.optimizers import base, saving, update
from tf_mixed.optimizers.per_layer.backward import emit, trace


def test_every_shared_adapter_and_every_function_that_may_miss_an_attribute_is_tested_here():
    """The loss of a private name raises an error. That of an attribute with a default would not."""
    tests = "".join(path.read_text() for path in Path(__file__).parent.glob("*.py"))
    untested = []
    for path in (tools.ROOT / "tf_mixed").rglob("*.py"):
        for node in ast.parse(path.read_text()).body:
            if not isinstance(node, ast.FunctionDef) or node.name.startswith("_"):
                continue
            found = (x for x in ast.walk(node) if isinstance(x, ast.Call) and len(x.args) == 3)
            has_default = any(ast.unparse(call.func) == "getattr" for call in found)
            if has_default or path.parent.name == "compat":
                untested += [node.name] * (f".{node.name}" not in tests)
    assert not untested


def test_xla_context():
    def probe():
        return tf.constant(tf_xla.in_xla())

    assert not probe() and not tf.function(probe)() and tf.function(probe, jit_compile=True)()


def test_the_graph_and_whether_it_will_be_compiled():
    assert tf_graphs.current_graph() is None and not tf_xla.will_be_compiled()
    with tf_xla.compiled_later():
        assert tf_xla.will_be_compiled()
    graphs = []
    traced = tf.function(lambda: graphs.append(tf_graphs.current_graph())).get_concrete_function()
    assert graphs == [traced.graph]


def test_a_stored_tensor_reaches_xla_behind_a_barrier():
    function = tf.function(lambda x: tf_xla.optimization_barrier(x + 1) * 2, jit_compile=True)
    assert "opt-barrier" in function.experimental_get_compiler_ir(tf.ones(2))(stage="hlo")
    assert function(tf.ones(2)).numpy().tolist() == [4, 4]


@pytest.mark.parametrize("xla", [False, True])
def test_an_entry_of_a_vector(xla):
    assert tf.function(tf_xla.entry, jit_compile=xla)(tf.constant([3.0, 4.0, 5.0]), 1, True) == 4


def test_whether_ops_must_be_deterministic():
    with tools.deterministic():
        assert tf_xla.must_be_deterministic()
    assert not tf_xla.must_be_deterministic()


def test_the_variables_that_a_graph_uses():
    used, spare = tf.Variable(1.0), tf.Variable(1.0)
    graph = tf.function(lambda: tf.function(lambda: used + 1)()).get_concrete_function().graph
    assert tf_graphs.uses(graph, used) and not tf_graphs.uses(graph, spare)


def test_a_body_belongs_to_its_function_s_graph():
    found = []

    def branch():
        found.append((tf_graphs.current_graph(), tf_graphs.function_graph()))

    traced = tf.function(lambda x: tf.cond(x, branch, branch)).get_concrete_function(
        tf.constant(True)
    )
    assert all(body is not graph is traced.graph for body, graph in found) and found
    assert tf_graphs.function_graph() is None


def test_xla_rounds_to_a_power_of_two():
    function = tf.function(floats.without_mantissa, jit_compile=True)
    assert function(tf.constant([0.7, 1.4, 1.6, 0])).numpy().tolist() == [0.5, 1, 2, 0]


def test_the_format_of_a_list_s_elements():
    @tf.function
    def formats():
        flow = tf.TensorArray(tf.float16, 1).write(0, tf.ones([], tf.float16)).flow
        assert flow.dtype == tf.variant and emit.element_dtype(flow) == tf.float16
        return emit.element_dtype(tf.ones(1)) == tf.float32

    assert formats()


def test_the_gradient_of_an_op_that_never_ran():
    a, b = tf.constant([[2.0]]), tf.constant([[3.0]])
    attributes = {"transpose_a": False, "transpose_b": False}
    found = multiplying.op_gradients("MatMul", [a, b], attributes, tf.constant([[5.0]]))
    assert [gradient.numpy().item() for gradient in found] == [15, 10]


def test_unseen_variables_cause_no_second_trace():
    def traces(scope):
        calls, made = [], []

        @tf.function(autograph=False)
        def read():
            calls.append(None)
            with tf.init_scope(), scope():
                made.extend([] if made else [keras.Variable(3.0)])
            return made[0] + 0

        assert read() == 3
        return len(calls)

    assert (traces(tf_traces.without_retracing), traces(contextlib.nullcontext)) == (1, 2)


def test_recording():
    x = tf.constant(1.0)
    with tf.GradientTape() as tape:
        assert not tf_tapes.is_recorded([x])
        tape.watch(x)
        assert tf_tapes.is_recorded([x])


def test_calls_and_copies():
    @tf.function
    def outer(x):
        call = tf.function(tf.sin, jit_compile=True)(x).op
        assert trace.must_compile(call) and not tf_graphs.is_stateful(call)
        assert tf_graphs.is_stateful(tf.print(x))
        assert "Sin" in [op.type for op in tf_graphs.called_graphs(call)["f"][0].get_operations()]
        return tf_graphs.copy_op(call, [x - x], []).outputs[0]

    assert float(outer(tf.constant(1.0))) == 0


def test_traces_by_key_and_eager_functions():
    traces = []
    function = tf.function(lambda: traces.append(tf.executing_eagerly()))
    for key in "aba":
        with tf_traces.traced_as(key):
            function()
    with eager.repeatable():
        function()
        assert tf.function(lambda: tf.constant(tf_xla.in_xla()), jit_compile=True)()
    function()
    assert traces == [False, False, True, False]


def test_optimizer_internals():
    variables = [keras.Variable(1.0), keras.Variable(2.0)]
    optimizer = keras.optimizers.SGD(use_ema=True, gradient_accumulation_steps=2)
    optimizer.apply([tf.constant(0.0)] * 2, variables)
    assert keras_optimizers.known_variables(optimizer)[1] is variables[1]
    assert keras_optimizers.variable_index(optimizer, variables[1]) == 1
    assert keras_optimizers.variable_index(optimizer, keras.Variable(0.0)) is None
    assert base.raw_iterations(optimizer).numpy() == 1
    assert [average.numpy() for _, average in base.moving_averages(optimizer)] == [1, 2]


@pytest.mark.newest
def test_the_members_of_an_optimizer():
    adam, sgd = keras.optimizers.Adam(epsilon=0.5), keras.optimizers.SGD(momentum=0.5)
    both = keras.optimizers.OptimizerMap(adam, {"kernel": sgd})
    assert set(keras_optimizers.members(keras.optimizers.MultiOptimizer(both))) == {adam, sgd}
    assert keras_optimizers.members(adam) == [adam]
    (model := keras.Sequential()).compile(keras.optimizers.MultiOptimizer(both))
    assert set(keras_optimizers.members_in(model)) == {adam, sgd}


def test_what_optimizers_hold():
    adam, sgd = keras.optimizers.Adam(epsilon=0.5), keras.optimizers.SGD()
    (rate,) = keras_optimizers.rate_sources(tools.Stock(adam))
    assert rate is adam.learning_rate
    assert keras_optimizers.innermost(tools.Stock(adam)) is keras_optimizers.innermost(adam) is adam
    assert (advice.epsilon_of(tools.Stock(adam)), advice.epsilon_of(sgd)) == (0.5, 0)


def test_float8_scales_are_overwritten():
    dense = layers.Dense(1, use_bias=False)
    dense.build((1, 1))
    dense.quantize("float8")
    assert [v.name for v in dense.weights if not keras_optimizers.is_overwritten(v)] == ["kernel"]
    assert len(dense.weights) > 1


def test_reduced_gradients_are_applied_once_and_within_a_conditional(mirrored):
    with mirrored.scope():
        variable, sgd = keras.Variable(1.0), keras.optimizers.SGD(0.5, weight_decay=0.5)
        sgd.build([variable])

    def merged(strategy):
        apply = lambda: update.apply_reduced(sgd, [tf.constant(1.0)], [variable])  # noqa: E731
        tf.cond(variable > 0, apply, lambda: None)

    tf.function(
        lambda: mirrored.run(lambda: tf.distribute.get_replica_context().merge_call(merged))
    )()
    assert [copy.numpy() for copy in variable.value.values] == [0.25, 0.25]
    # The name that is shadowed must be the one that TensorFlow asks.
    with mirrored.scope(), scopes.shadowed(mirrored.extended, "_use_merge_call", lambda: False):
        assert tf.__internal__.distribute.strategy_supports_no_merge_call()
    with mirrored.scope():
        assert not tf.__internal__.distribute.strategy_supports_no_merge_call()


def test_what_checkpoints_and_saved_models_hold(tmp_path):
    owner, hidden = tf.Module(), [keras.Variable(1.0), tf.Variable(2.0)]
    saving.track_in_checkpoints(owner, "kept", hidden[0])
    saving.export_with(owner, lambda: hidden[1:])
    path = tf.train.Checkpoint(owner).write(str(tmp_path / "a"))
    assert [name.split("/")[0] for name, _ in tf.train.list_variables(path)][1:] == ["kept"]
    owner.read = tf.function(lambda: hidden[1] + 0, input_signature=[])
    tf.saved_model.save(owner, str(tmp_path))
    assert tf.saved_model.load(str(tmp_path)).read() == 2


class Block(keras.Model):
    def __init__(self):
        super().__init__()
        self.norm, self.head = layers.BatchNormalization(), layers.Dense(2, "softmax")

    def call(self, x):
        return self.head(self.norm(x))

    @classmethod
    def from_config(cls, config):
        return cls()


X = np.ones((2, 1), "float32")


def test_the_layers_and_weights_of_a_model():
    model = keras.Sequential([block := Block()])
    found = keras_layers.all_layers(model)
    assert found[:2] == [model, block] and set(found[2:]) == {block.norm, block.head}
    assert keras_layers.child_layers(model) == [block]
    model(X)
    block.trainable = False
    assert keras_layers.own_weights(block) == [] and len(keras_layers.own_weights(block.norm)) == 4
    statistics = [variable.name for variable in keras_layers.own_statistics(block.norm)]
    assert statistics == ["moving_mean", "moving_variance"]


def test_the_kinds_of_layers():
    block, lookup, dropout = Block(), layers.StringLookup(), layers.Dropout(0.5)
    everything = [block, block.head, lookup, dropout, layers.Rescaling(2), keras.Sequential()]

    def which(predicate):
        return [type(layer).__name__ for layer in everything if predicate(layer)]

    assert which(keras_layers.is_keras_layer) == ["Dense", "StringLookup", "Dropout", "Rescaling"]
    assert which(keras_layers.preprocessing_layers) == ["StringLookup", "Rescaling"]
    assert which(copying.has_own_from_config) == ["Block"]
    assert which(probe.draws_random_numbers) == ["Dropout"]
    assert which(copying.has_assets) == ["StringLookup"]
    assert which(lambda layer: layer_policies.activation_name(layer) == "softmax") == ["Dense"]


def test_the_symbolic_side_of_a_model():
    x, dense = keras.Input((1,), name="x"), layers.Dense(1, name="out")
    model = keras.Model({"x": x}, dense(x))
    assert keras_models.symbolic_inputs(model)[0] is keras_models.input_structure(model)["x"] is x
    assert keras_models.output_names(model) == ["out"]
    assert keras_models.symbolic_inputs(Block()) == keras_models.output_names(Block()) == []
    layer, (given,) = keras_layers.producer(model.output)
    assert layer is dense and given is x
    nested = keras.Sequential([keras.Input((1,), dtype="float16"), layers.Dense(1)])
    with probe.under_float32_policies(keras.Sequential([keras.Input((1,)), nested])):
        assert nested.inputs[0].dtype == keras_layers.child_layers(nested)[0].dtype == "float32"
    assert nested.inputs[0].dtype == "float16"


def test_copies_keep_what_a_config_loses():
    original = layers.Lambda(lambda x, by: x * by, (7,), arguments={"by": 3})
    copy = copying.copy_lambda(original)
    assert copy(X).numpy().tolist() == [[3], [3]] and copy.compute_output_shape((2, 1)) == (2, 7)

    calls = []
    with keras.RematScope():
        recomputed = layers.Identity()
    layer = layers.Lambda(lambda x: calls.append(x) or x * x, (1,))
    copying.copy_remat_mode(recomputed, layer)
    with tf.GradientTape() as tape:
        tape.watch(x := tf.constant(X))
        y = layer(x)
    calls.clear()
    tape.gradient(y, x)
    assert len(calls) == 1


def test_a_compiled_model(tmp_path):
    model, other = keras.Sequential([layers.Dense(1)]), keras.optimizers.Adam()
    assert keras_models.compiled_with(model, "loss") is keras_models.compiled_with(
        model, "optimizer"
    )
    model.compile("sgd", "mse")
    assert keras_models.compiled_with(model, "loss") == "mse"
    assert keras_models.optimizers_of(model) == [keras_models.compiled_with(model, "optimizer")]
    keras_models.replace_optimizer(model, other)
    keras_models.build_symbolically(model, (X, X))
    assert model.built and other.built and other.iterations.numpy() == 0
    model.save(tmp_path / "a.keras")
    assert type(keras.saving.load_model(tmp_path / "a.keras").optimizer) is keras.optimizers.Adam


def test_the_stateless_scope():
    with keras.StatelessScope():
        assert keras_layers.in_stateless_scope()
    assert not keras_layers.in_stateless_scope()


def test_the_side_effects_of_a_trace():
    written = tf.Variable(1.0)
    inner = tf.function(lambda: written.assign_add(1.0))
    traced = tf.function(lambda: inner()).get_concrete_function()
    assert [op.type for op in tf_graphs.side_effects(traced.graph)] == ["StatefulPartitionedCall"]


def test_marked_ops_are_compiled_in_a_plain_graph():
    @tf.function(autograph=False)
    def function(x):
        graph, early = tf_graphs.current_graph(), x + x[::-1]
        assert not clusters.marks_for_xla(graph)
        clusters.mark_for_xla(graph, {"AddV2", "Mul"})
        assert clusters.marks_for_xla(graph)
        return early * x

    assert "_XlaRun" in tools.executed_ops(lambda: function(tf.ones(3)))


def test_the_variables_that_an_op_writes():
    read, written = tf.Variable(1.0), tf.Variable(1.0, dtype=tf.float64)
    function = tf.function(lambda: written.assign_add(tf.cast(read, tf.float64)))
    ops = function.get_concrete_function().graph.get_operations()
    (handle,) = (handle for op in ops for handle in effects.written_handles(op))
    assert tf_graphs.held_dtype(handle) == tf.float64


def test_variables_are_restored():
    count, table, generator = (
        tf.Variable(1),
        tf.Variable([1.0, 2.0]),
        tf.random.Generator.from_seed(0),
    )
    before = tools.values(state := [count, table, generator.state])
    with eager.variables_restored():
        assert count.assign_add(1).numpy() == 2
        table.scatter_add(tf.IndexedSlices([generator.normal([])], [0]))
    tools.assert_same(tools.values(state), before)


def test_a_part_of_a_graph_runs_alone_and_restarts_its_draws():
    handle = tf_graphs.new_variable(tf.constant(0.0))

    @tf.function
    def whole(x):
        tf.raw_ops.AssignVariableOp(resource=handle, value=x)
        tensors.extend([x, double := 2 * x, double + tf.random.normal([], seed=1)])

    tensors = []
    trace = whole.get_concrete_function(tf.TensorSpec([]))
    x, double, result = tensors
    tf_functions.reroute(double, x)
    ops = walk.in_topological_order(walk.ancestors([result.op], trace.graph.get_operations()))
    part = tf_functions.GraphPart(ops, [x], [result])
    assert part.get_operations() == ops and not tf_traces.is_stale(trace)
    first, second = (
        tf_functions.call_unoptimized(part.new_function(), [tf.constant(v)])[0] for v in (1.0, 4.0)
    )
    assert float(second - first) == pytest.approx(3)
    assert tf.raw_ops.ReadVariableOp(resource=handle, dtype=tf.float32) == 0


def test_a_loop_can_be_made_sequential():
    graph = tf.function(lambda: tf.map_fn(tf.sin, tf.ones(3))).get_concrete_function().graph
    (loop,) = (op for op in graph.get_operations() if "While" in op.type)
    tf_functions.make_sequential(loop)
    assert loop.get_attr("parallel_iterations") == 1


def test_a_call_with_an_if_on_a_tensor_outside_a_strategy(mirrored):
    def sign(x):
        assert tf.distribute.get_replica_context() and not tf.distribute.has_strategy()
        return 1 if x > 0 else -1

    @tf.function(autograph=False)
    def function(x):
        with tf_functions.outside_strategy():
            return tf_functions.call_traced(sign, x)

    with mirrored.scope():
        assert function(tf.constant(-2.0)) == -1 and tf.distribute.in_cross_replica_context()


def test_losses_metrics_and_the_training_argument():
    (layer := layers.ActivityRegularization(1.0))(tf.ones((1, 1)))
    assert keras_layers.own_losses(layer) == layer.losses != []
    (model := keras.Sequential([keras.Input((1,)), layers.Dense(1)])).compile(
        loss="mse", metrics=["mae"]
    )
    model.test_on_batch(X, X)
    assert "mae" in [metric.name for metric in keras_layers.all_metrics(model)]
    assert keras_models.loss_in_evaluation(model, X + 2, X, X, None) == 4
    kinds = [layers.Dropout(0.5), layers.Dense(1), layers.ReLU(), keras.Sequential()]
    assert list(map(keras_layers.depends_on_training, kinds)) == [True, False, False, False]


def test_a_train_step_of_one_s_own():
    class Own(keras.Sequential):
        def train_step(self, data):
            return super().train_step(data)

    assert keras_models.has_own_step(Own(), "train_step")
    assert not keras_models.has_own_step(Own(), "test_step")


def test_a_tape_in_a_strategy_s_scope(mirrored):
    with mirrored.scope():
        variable = tf.Variable(3.0)
        with eager.on_first_replica():
            with tf.GradientTape() as tape:
                square = variable**2
            assert tape.gradient(square, variable).numpy() == 6


def test_the_patterns_of_keras_hub():
    task = hub.task()
    assert copying.has_own_constructor(task)
    assert not copying.has_own_constructor(keras.Model(task.input, task.output))
    assert keras_layers.preprocessing_layers(task) == [keras_layers.preprocessor_of(task)]
    assert keras_layers.preprocessor_of(task.backbone) is None
    embedding = task.backbone.embedding
    assert not keras_layers.rounds_inputs_of_logits(embedding)
    embedding.quantize("int8")
    assert keras_layers.rounds_inputs_of_logits(embedding)


def test_adapters():
    (dense := layers.Dense(4)).build((2, 4))
    kernel = dense.kernel
    assert adapters.kernel_under_adapter(dense) is copying.adapter_settings(dense) is None
    dense.enable_lora(2, 3)
    assert adapters.kernel_under_adapter(dense) is kernel
    assert copying.adapter_settings(dense) == (2, 3)


def test_the_gradient_of_a_quantized_layer_runs_in_a_context():
    (dense := layers.Dense(4)).build(X.shape)
    assert keras_layers.method_that_runs(dense) == "call"
    dense.quantize("int8")
    assert keras_layers.method_that_runs(dense) == "quantized_call"
    entered = []
    with tf.GradientTape() as tape:
        tape.watch(x := tf.constant(X))
        with quantized.keras_gradients_under(
            lambda: lambda: contextlib.nullcontext(entered.append(1))
        ):
            y = dense(x)
    assert not entered and keras_layers.is_quantized(dense)
    assert keras_layers.policy_like(dense, "bfloat16").name == "int8_from_bfloat16"
    assert tape.gradient(y, x) is not None and entered


def test_a_policy_in_a_map():
    policies = keras.dtype_policies.DTypePolicyMap("float32", {"a": keras.DTypePolicy("float16")})
    (dense := layers.Dense(1, name="a", dtype=policies)).build(X.shape)
    assert keras_layers.own_policy(dense).name == "float16"
    keras_layers.set_own_policy(dense, keras.DTypePolicy("float64"))
    assert dense.compute_dtype == "float64" and policies["a"].name == "float16"


def test_where_a_functional_model_holds_types():
    model = keras.Model(x := keras.Input((1,)), keras.ops.cast(x, "float16"))
    for attributes in widening.attributes_with_dtypes(model):
        attributes.update({k: "float64" for k, v in attributes.items() if str(v) == "float16"})
    assert model(X).dtype == model.output.dtype == "float64"
    assert keras.Model.from_config(model.get_config())(X).dtype == "float64"


def test_a_float16_product_with_a_float32_result():
    @tf.function(jit_compile=True)
    def squared(x):
        pair = tf_xla.shared_barrier([x, x])
        return stored_products.dot_with_float32_result(*pair, [[0], [0]], [[], []])

    assert squared(tf.constant([300, 400], tf.float16)).numpy() == 250000


def test_a_step_between_two_ops_outlives_grappler():
    @tf.function
    def function(x, is_ordered):
        first = tf.sin(x)
        second = tf.cos(x)
        if is_ordered:
            stages.run_one_step_after(second.op, [first.op])
        return first, second

    for is_ordered in (False, True):
        found = tools.executed_ops(partial(function, tf.constant(X), is_ordered))
        assert ("NoOp" in found) == is_ordered


def test_calls_of_functions_are_seen_and_the_frozen_ones_told_apart():
    seen, function, x = [], tf.function(lambda x: x * x), tf.Variable(1.0)
    handler = calls.Handler(None, note_function=lambda *call: seen.append(call))
    with calls.handled_by(handler, "a test"):
        with tf.GradientTape() as tape:
            y = function(x)
        tape.gradient(y, x)
        tf.function(lambda: tf.gradients(function(x), x)).get_concrete_function()
        (concrete := function.get_concrete_function(x))(x)
    assert [is_frozen for _, is_frozen in seen] == [False] * 4 + [True]
    assert seen[0][0] is seen[-1][0] is concrete.graph


def factor(value):
    return lambda settings, tensors, upstream: [value * upstream]


RULE = gradients.Rule("a test", factor(7), portable=factor(5))


def square_with_rule(x):
    with tf_tapes.not_recorded():
        y = x * x
    return gradients.attach(RULE, None, y, [x])


def test_tapes_are_told_of_another_op_than_the_one_that_ran():
    x = tf.constant(2.0)
    with tf.autodiff.ForwardAccumulator(x, x) as accumulator, tf.GradientTape() as tape:
        tape.watch(x)
        y = square_with_rule(x)
    assert (tape.gradient(y, x), accumulator.jvp(y)) == (7, 14)


def test_an_annotated_op_has_our_gradient_in_a_graph_and_another_in_an_export(
    monkeypatch, tmp_path
):
    gradients.install(RULE)
    module, x = tf.Module(), tf.Variable(2.0)
    module.run = tf.function(square_with_rule, [tf.TensorSpec([])], autograph=False)

    def slope(function):
        with tf.GradientTape() as tape:
            y = function(x)
        return tape.gradient(y, x)

    tf.saved_model.save(module, str(tmp_path))
    assert slope(module.run) == 7
    monkeypatch.delitem(gradients._RULES, RULE.name)  # as in a process without the package
    assert slope(tf.saved_model.load(str(tmp_path)).run) == 5


def test_a_product_knows_its_caller():
    seen = []

    def multiply(call, origin):
        seen.append((origin, callers.has_custom_gradient(), callers.place_in_loop()))
        return calls.run(call)

    def seen_in(function):
        seen.clear()
        with calls.handled_by(calls.Handler(multiply), "a test"):
            function(tf.eye(2))
        return seen

    def differentiated(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = tf.linalg.inv(x)
        tape.gradient(y, x)

    def loop(x):
        tf.while_loop(lambda _: True, lambda x: [x @ x @ x], [x], maximum_iterations=2)

    assert seen_in(lambda x: x @ x) == [(callers.Requester.MODEL, False, None)]
    assert seen_in(lambda x: tf.linalg.lstsq(x, x))[0][0] is callers.Requester.NUMERICAL_ROUTINE
    assert seen_in(differentiated)[0][0] is callers.Requester.TRANSFORMATION
    assert seen_in(tf.custom_gradient(lambda x: (x @ x, lambda g: g)))[0][1]
    places = [place for *_, place in seen_in(loop)]
    assert places[:2] == places[2:] and places[0] != places[1]


def test_ops_are_seen():
    seen = []
    with tf_tapes.after_each_op(lambda op_type, *_: seen.append(op_type)):
        tf.sin(1.0)
    tf.cos(1.0)
    assert seen == ["Sin"]


@pytest.mark.parametrize("module", [tf.random, keras.random])
@pytest.mark.parametrize("name", ["uniform", "normal", "truncated_normal"])
def test_random_ops_repeat_in_every_float_type(module, name):
    def draw(dtype):
        with eager.repeatable():
            return getattr(module, name)([8], dtype=dtype)

    tools.assert_close(draw("float16"), draw("float32"), rtol=1e-3)
    assert tools.worst_error([getattr(module, name)([8])], [draw("float32")]) > 0.1


def test_batch_normalization_asks_for_its_moments(monkeypatch):
    kind = sync_batch_norm.SyncBatchNormalization
    monkeypatch.setattr(kind, "_moments", lambda *_: (tf.constant([-5.0]), tf.constant([4.0])))
    tools.assert_close((layer := kind(epsilon=0.0))(X, training=True), 3 * X)
    assert list(layer._reduction_axes) == [0]
    monkeypatch.delattr(layers.BatchNormalization, "_moments")
    with pytest.raises(RuntimeError, match="Upgrade tf-mixed"):
        kind()


def test_a_seed_s_state_counts_its_draws():
    (layer := layers.Dropout(0.5, seed=7))(X, training=True)
    assert keras_layers.draws(layer) == [1]
    second = layer(X, training=True)
    keras_layers.set_draws(other := layers.Dropout(0.5, seed=7), [1])
    tools.assert_same([other(X, training=True)], [second])


def test_the_optimizers_of_the_models_inside():
    class Own(keras.Sequential):
        def train_step(self, data):
            return {}

    (inner := keras.Sequential([keras.layers.Dense(1)])).compile("sgd")
    for kind, others in ((keras.Sequential, []), (Own, [inner.optimizer])):
        (model := kind([inner])).compile("adam")
        assert keras_models.optimizers_in_step(model) == [model.optimizer, *others]
