"""All that the package takes from TensorFlow or Keras beyond their documented interface.

That is every private name, and every attribute that may be missing, whose loss would go unnoticed.
`tests/test_internals.py` shows that each function here still has its effect.
"""

from __future__ import annotations

import contextlib
import contextvars
import functools
import inspect
import itertools
import sys
import threading
import traceback
import types
import uuid
from collections.abc import Callable, Container, Hashable, Iterator, Sequence
from typing import Any, Literal, NamedTuple

import keras
import keras.src.ops
import tensorflow as tf
from keras.src.backend.common import stateless_scope
from keras.src.models import functional
from tensorflow.compiler.tf2xla.ops import gen_xla_ops
from tensorflow.compiler.xla import xla_data_pb2
from tensorflow.core.function.polymorphism import function_cache
from tensorflow.python.distribute import distribute_lib
from tensorflow.python.eager import record
from tensorflow.python.eager.polymorphic_function import (
    concrete_function,
    function_context,
    polymorphic_function,
)
from tensorflow.python.framework import auto_control_deps_utils, op_callbacks, ops
from tensorflow.python.ops import (
    control_flow_util,
    gen_random_ops,
    gen_stateless_random_ops_v2,
    handle_data_util,
    resource_variable_ops,
)
from tensorflow.python.ops.parallel_for import pfor
from tensorflow.python.saved_model import save
from tensorflow.python.trackable import data_structures

from tf_mixed import scopes


def current_graph() -> Any:
    """The graph being traced, or None in eager execution."""
    return None if tf.executing_eagerly() else tf.compat.v1.get_default_graph()


def function_graph() -> Any:
    """As `current_graph`, but for the body of a loop or a conditional, that of its function."""
    graph = current_graph()
    while getattr(graph, "is_control_flow_graph", False):
        graph = graph.outer_graph
    return graph


def in_xla() -> bool:
    """Whether the code being traced will be compiled by XLA."""
    graph = current_graph()
    return graph is not None and bool(control_flow_util.GraphOrParentsInXlaContext(graph))


_COMPILED_LATER = contextvars.ContextVar("compiled_later", default=False)


def compiled_later() -> contextlib.AbstractContextManager[None]:
    """For code that is traced first, and handed to XLA afterwards."""
    return scopes.assigned(_COMPILED_LATER, True)


def will_be_compiled() -> bool:
    return in_xla() or _COMPILED_LATER.get()


_XLA_MARK = "_XlaCompile"
# Grappler leaves a sum with this mark alone. The one that it would make instead splits a cluster.
_GRAPPLER_MARK = "_grappler_ArithmeticOptimizer_AddOpsRewriteStage"


def mark_for_xla(graph: tf.Graph, op_types: Container[str]) -> None:
    """Has TensorFlow compile the graph's ops of these types in clusters, those to come included."""
    mark = tf.compat.v1.AttrValue(b=True)
    for name in (_XLA_MARK, _GRAPPLER_MARK):
        for op in graph.get_operations():
            if op.type in op_types and name not in op.node_def.attr:
                op._set_attr(name, mark)
        graph._attr_scope_map.setdefault(name, lambda node: mark if node.op in op_types else None)


def marks_for_xla(graph: tf.Graph | None) -> bool:
    return graph is not None and _XLA_MARK in graph._attr_scope_map


def optimization_barrier(tensor: tf.Tensor) -> tf.Tensor:
    """Makes XLA compute `tensor` once and keep it, rather than anew in each consumer."""
    return shared_barrier([tensor])[0]


def shared_barrier(tensors: Sequence[tf.Tensor]) -> Sequence[tf.Tensor]:
    """XLA computes all of them before it uses any, and takes each for a new tensor."""
    return gen_xla_ops.xla_optimization_barrier(list(tensors)) if in_xla() else tensors


def without_mantissa(tensor: tf.Tensor) -> tf.Tensor:
    """Each float32 rounded to the nearest power of two, by one op that only XLA has."""
    return gen_xla_ops.xla_reduce_precision(tensor, exponent_bits=8, mantissa_bits=0)


def dot_with_float32_result(
    first: tf.Tensor, second: tf.Tensor, summed: Sequence[list[int]], batch: Sequence[list[int]]
) -> tf.Tensor:
    """An op that only XLA has. The result has the batch axes, and then the others in order."""
    axes = xla_data_pb2.DotDimensionNumbers(
        lhs_contracting_dimensions=summed[0],
        rhs_contracting_dimensions=summed[1],
        lhs_batch_dimensions=batch[0],
        rhs_batch_dimensions=batch[1],
    )
    return gen_xla_ops.xla_dot_v2(first, second, axes.SerializeToString(), "", tf.float32)


def without_retracing() -> contextlib.AbstractContextManager[None]:
    """Hides new variables from a `tf.function`, which would trace again. Needs `tf.init_scope`."""
    graph = tf.compat.v1.get_default_graph()
    creators = [
        (priority, creator)
        for priority, creator in graph._variable_creator_stack
        if getattr(creator, "__name__", "") != "variable_capturing_scope"
    ]
    return scopes.patched(graph, "_variable_creator_stack", creators)


def is_recorded(tensors: Sequence[tf.Tensor]) -> bool:
    """Whether an open gradient tape would record an op on any of these tensors."""
    return bool(record.should_record_backprop(list(tensors)))


def has_open_tape() -> bool:
    return bool(record.could_possibly_record())


def not_recorded() -> contextlib.AbstractContextManager[None]:
    """Hides ops from every gradient tape and `ForwardAccumulator` of this thread."""
    manager: contextlib.AbstractContextManager[None] = record.stop_recording()
    return manager


def record_on_tapes(
    result: tf.Tensor, inputs: Sequence[tf.Tensor], backward: Callable[[Any], Sequence[Any]]
) -> None:
    """Records one op on all open tapes. An accumulator derives the forward mode from `backward`."""
    record.record_operation("TfMixed", [result], list(inputs), backward)


_ANNOTATION = "_tf_mixed"
GradientChooser = Callable[[tf.Operation], Callable[..., Any] | None]


def annotated_identity(tensors: Sequence[tf.Tensor], text: str, is_exported: bool) -> tf.Tensor:
    """The first tensor, from an `IdentityN` of all that holds `text` for `annotation_of`.

    If `is_exported`, the op also gets a name under which `export_gradients` saves its gradient.
    """
    result = tf.identity_n(list(tensors))[0]
    names = {"_gradient_op_type": f"TfMixedGradient-{uuid.uuid4().hex}"} if is_exported else {}
    for key, value in {_ANNOTATION: text, **names}.items():
        result.op._set_attr(key, tf.compat.v1.AttrValue(s=value.encode()))
    return result


def annotation_of(op: tf.Operation) -> str:
    attributes = op.node_def.attr if op.type == "IdentityN" else {}
    return str(attributes[_ANNOTATION].s.decode()) if _ANNOTATION in attributes else ""


def override_gradients(choose: GradientChooser) -> None:
    """Has `choose(op)` differentiate each op of a graph for which it is not None."""
    original = ops.get_gradient_function
    ops.get_gradient_function = lambda op: choose(op) or original(op)


def export_gradients(choose: GradientChooser) -> None:
    """Has a SavedModel hold `choose(op)` for each op of `annotated_identity` that is exported.

    TensorFlow looks a gradient up by its name, so each is registered while its op is saved.
    """
    original, registry = save._iterate_op_types, ops._gradient_registry

    def with_gradients(function: Any) -> Iterator[tuple[bytes, tf.Operation]]:
        for name, op in original(function):
            with contextlib.ExitStack() as stack:
                if gradient := choose(op):
                    key = name.decode()
                    # Loading an export registers the saved gradient, which cannot always be saved
                    # again: it may hold tensors of another graph.
                    if loaded := registry._registry.pop(key, None):
                        stack.callback(registry._registry.update, {key: loaded})
                    registry.register(tf.autograph.experimental.do_not_convert(gradient), key)
                    stack.callback(registry._registry.pop, key)
                yield name, op

    save._iterate_op_types = with_gradients


def override_vectorization(
    convert: Callable[[tf.Operation, Callable[..., Any]], Any],
    replace: Callable[[tf.Operation], tf.Tensor | None],
) -> None:
    """Changes how `tf.vectorized_map` and Jacobians rebuild the first output of some ops.

    Args:
        convert: Takes each `IdentityN` to be vectorized, and a function that vectorizes any
            function of that op's inputs. It returns what that returns, or None to leave the op.
        replace: Takes each op that was made as a copy of another. It returns a tensor to use in
            place of the first output, or None.
    """
    converters, create_recorded = pfor._pfor_converter_registry, pfor._create_op
    convert_identity = converters["IdentityN"]

    # A forward accumulator differentiates each op as it is made, and raises if it cannot.
    def create_op(op_type: str, *args: Any, **kwargs: Any) -> tf.Operation:
        old = current_graph()._default_original_op
        is_hidden = old is not None and old.type == op_type and _needs_no_derivative(old)
        with not_recorded() if is_hidden else contextlib.nullcontext():
            return create_recorded(op_type, *args, **kwargs)

    # The other outputs of an `IdentityN` bypass it, or their gradients would reach the old result.
    def convert_annotated(given: Any) -> Any:
        first = convert(given.op, functools.partial(_vectorize, given))
        return convert_identity(given) if first is None else [first, *given.inputs[1:]]

    def create_replaced(*args: Any, **kwargs: Any) -> Any:
        first = replace(op := create_op(*args, **kwargs))
        others = op.inputs[1:] if op.type == "IdentityN" else op.outputs[1:]
        return op if first is None else types.SimpleNamespace(outputs=[first, *others])

    def convert_elementwise(given: Any) -> list[Any]:
        tensors, dtypes = [x.t for x in given.inputs], [t.dtype for t in given.outputs]
        outputs = create_op(given.op_type, tensors, dtypes, given.op.node_def.attr).outputs
        return [pfor.wrap(t, x.is_stacked) for t, x in zip(outputs, given.inputs, strict=True)]

    converters["IdentityN"], pfor._create_op = convert_annotated, create_replaced
    # This package emits these. TensorFlow would warn, and run each in a loop.
    for op_type in ("Bitcast", "PreventGradient", "XlaOptimizationBarrier", "XlaReducePrecision"):
        converters.setdefault(op_type, convert_elementwise)


def _needs_no_derivative(op: tf.Operation) -> bool:
    if op.type == "XlaReducePrecision":  # as in `without_mantissa`, which is piecewise constant
        return bool(op.get_attr("mantissa_bits") == 0)
    # A guard that only feeds an annotated op is rebuilt, and then left unused.
    return op.type == "PreventGradient" and all(map(annotation_of, op.outputs[0].consumers()))


def _vectorize(given: Any, function: Callable[..., tf.Tensor]) -> Any:
    specs = [tf.TensorSpec(tensor.shape, tensor.dtype) for tensor in given.op.inputs]
    graph = tf.function(function, autograph=False).get_concrete_function(*specs).graph
    outer = given.pfor
    converter = pfor.PFor(
        outer.loop_var,
        outer.loop_len_vector[0],
        graph.get_operations(),
        outer.fallback_to_while_loop,
        outer.all_indices,
        outer.all_indices_partitioned,
        outer.pfor_config,
    )
    for placeholder, value in zip(graph.inputs, given.inputs, strict=True):
        converter._add_conversion(placeholder, value)
    return converter._convert_helper(graph.outputs[0])


def is_stateful(op: tf.Operation) -> bool:
    return bool(op.op_def is None or op.op_def.is_stateful)


def side_effects(graph: tf.Graph) -> list[tf.Operation]:
    """The ops of a traced function that run whether or not its results need them."""
    return list(graph.control_outputs)


def written_handles(op: tf.Operation) -> list[tf.Tensor]:
    """Those of its resource inputs that an op may change."""
    return list(auto_control_deps_utils.get_read_write_resource_inputs(op)[1])


def variable_dtype(handle: tf.Tensor) -> tf.DType | None:
    """None for the handle of anything but a variable."""
    elements = handle_data_util.get_resource_handle_data(handle).shape_and_type
    return tf.as_dtype(elements[0].dtype) if len(elements) == 1 else None


def called_graphs(op: tf.Operation) -> dict[str, list[tf.Graph]]:
    """The bodies of a call, loop or conditional, by the attribute that names them."""
    graphs = {}
    for key, value in op.node_def.attr.items():
        if functions := _functions(value):
            graphs[key] = [op.graph._get_function(f.name).graph for f in functions]
    return graphs


def _functions(attribute: Any) -> list[Any]:
    return [attribute.func] if attribute.HasField("func") else list(attribute.list.func)


def must_compile(op: tf.Operation) -> bool:
    """Whether `op` calls a `tf.function(jit_compile=True)`."""
    attributes = op.node_def.attr
    return "_XlaMustCompile" in attributes and bool(attributes["_XlaMustCompile"].b)


def copy_op(
    op: tf.Operation,
    inputs: Sequence[tf.Tensor],
    controls: Sequence[tf.Operation],
    widened: bool = False,
) -> tf.Operation:
    """Emits `op` again in the current graph, on other inputs. `widened` makes float16 float32."""
    graph = tf.compat.v1.get_default_graph()
    # "_class" colocates with other ops by name, and those may not exist in this graph.
    attributes = {key: value for key, value in op.node_def.attr.items() if key != "_class"}
    for key, value in attributes.items():
        if widened and value.type == tf.float16.as_datatype_enum:
            attributes[key] = tf.compat.v1.AttrValue(type=tf.float32.as_datatype_enum)
        for function in _functions(value):
            graph._add_function_recursive(op.graph._get_function(function.name))
    name = f"{op.name}_scaled"  # Horovod tells collectives apart by the last part of the name
    with graph.control_dependencies(controls), graph.device(op.device or (lambda o: o.device)):
        copy = graph.create_op(op.type, list(inputs), attrs=attributes, name=name)
    for new, old in zip(copy.outputs, op.outputs, strict=True):
        new.set_shape(old.shape)
        if not widened:
            handle_data_util.copy_handle_data(old, new)
    return copy


def wrap_op_function(op_type: str, wrap: Callable[[Any], Any]) -> Any:
    """Replaces the generated function through which TensorFlow asks for an op, and returns it."""
    is_raw = hasattr(tf.raw_ops, op_type)
    raw = getattr(tf.raw_ops if is_raw else gen_xla_ops, op_type)
    module = inspect.unwrap(raw).__globals__
    (name,) = (name for name in module if name.replace("_", "") == op_type.lower())
    original, module[name] = module[name], wrap(module[name])
    if is_raw:
        setattr(tf.raw_ops, op_type, module[name])
    return original


_LIBRARIES = ("tensorflow.", "keras.src.backend.", "keras.src.ops.")
_NUMERICAL = (
    *(f"tensorflow.python.ops.{name}" for name in ("linalg", "image_ops", "signal")),
    *(f"keras.src.ops.{name}" for name in ("linalg", "image")),
)
_VECTORIZER = "tensorflow.python.ops.parallel_for.pfor"
_CUSTOM_GRADIENT = "tensorflow.python.ops.custom_gradient"
_LOOP = "tensorflow.python.ops.while_loop"


class Caller(NamedTuple):
    """Who asks for an op, by the stack of the current thread."""

    is_numerical_routine: bool  # a solver, or an image or signal function
    is_transformation: bool  # TensorFlow differentiates or vectorizes an op that exists already
    has_custom_gradient: bool  # so the op's own gradient is not used
    place_in_loop: Hashable | None  # the same in each trip of an eager `tf.while_loop`


def caller() -> Caller:
    """Describes who asked for the op that this package has intercepted."""
    stack = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
    frames = list(itertools.dropwhile(lambda f: _module(f).startswith("tf_mixed."), stack))
    modules = list(map(_module, frames))
    library = list(itertools.takewhile(lambda name: name.startswith(_LIBRARIES), modules))

    has_custom_gradient = _CUSTOM_GRADIENT in modules
    if has_custom_gradient:
        depth = modules.index(_CUSTOM_GRADIENT)
        # `tf.recompute_grad` runs a layer again, and then does use the gradients of its ops.
        is_recomputed = frames[depth].f_code.co_name.startswith("inner")
        has_custom_gradient = not (is_recomputed and "tf_mixed.casting.marking" in modules[:depth])
    is_in_loop = tf.executing_eagerly() and _LOOP in modules
    return Caller(
        any(name.startswith(_NUMERICAL) for name in library),
        any(name == _VECTORIZER or name.endswith("_grad") for name in library),
        has_custom_gradient,
        tuple((frame.f_code, frame.f_lasti) for frame in frames) if is_in_loop else None,
    )


def _module(frame: types.FrameType) -> str:
    return str(frame.f_globals.get("__name__", ""))


_TRACE_KEYS = contextvars.ContextVar[frozenset[Hashable]]("trace_keys", default=frozenset())


def traced_as(key: Hashable) -> contextlib.AbstractContextManager[None]:
    """Has each `tf.function` that is called meanwhile keep separate traces for `key`."""
    _key_traces()
    return scopes.assigned(_TRACE_KEYS, _TRACE_KEYS.get() | {key})


_GENERATIONS = itertools.count(1)
_generation = [0]


def retrace_all_functions() -> None:
    """Has every `tf.function` of the process be traced anew when it is next called."""
    _key_traces()
    _generation[0] = next(_GENERATIONS)


@contextlib.contextmanager
def traces_kept() -> Iterator[None]:
    """After this block, functions have their old traces again, despite `retrace_all_functions`."""
    before = _generation[0]
    try:
        yield
    finally:
        _generation[0] = before


@functools.cache
def _key_traces() -> None:
    original = function_context.make_function_context

    def with_keys(*args: Any, **kwargs: Any) -> Any:
        found, keys = original(*args, **kwargs), _TRACE_KEYS.get()
        extended = found._replace(context=(found.context, keys, _generation[0]))
        return extended if keys or _generation[0] else found

    function_context.make_function_context = with_keys


# The attributes of a variable's handle, and that of a trace. Dates count the changes.
_CHANGED, _IS_REPLACED, _TRACED = "_tf_mixed_changed", "_tf_mixed_replaced", "_tf_mixed_traced"
_latest_change = [0]


def retrace_users_of(variables: Sequence[keras.Variable]) -> None:
    """Has each `tf.function` that reads one of them be traced anew when it is next called."""
    _note_change(variables, _CHANGED, _latest_change[0] + 1)


def set_replaced(variable: keras.Variable, is_replaced: bool) -> None:
    """No trace is called again that reads the TensorFlow variable which is behind it now."""
    _note_change([variable], _IS_REPLACED, is_replaced)


def _note_change(variables: Sequence[keras.Variable], name: str, value: int) -> None:
    _drop_stale_traces()
    for handle in (h for variable in variables for h in _handles(variable_behind(variable))):
        setattr(handle, name, value)
    _latest_change[0] += 1


def _handles(variable: tf.Variable) -> list[tf.Tensor]:
    with tf.init_scope():
        return [copy.handle for copy in getattr(variable, "values", [variable])]


@functools.cache
def _drop_stale_traces() -> None:
    lookup, add = function_cache.FunctionCache.lookup, function_cache.FunctionCache.add

    def add_with_date(cache: Any, trace: Any, context: Any = None) -> None:
        vars(trace)[_TRACED] = (_latest_change[0], None)
        add(cache, trace, context)

    def is_stale(trace: Any) -> bool:
        traced, checked = vars(trace).get(_TRACED, (0, None))
        for handle in trace.graph.external_captures if checked != _latest_change[0] else ():
            if getattr(handle, _CHANGED, 0) > traced or getattr(handle, _IS_REPLACED, False):
                return True
        vars(trace)[_TRACED] = (traced, _latest_change[0])
        return False

    def lookup_fresh(cache: Any, function_type: Any, context: Any = None) -> Any:
        while (trace := lookup(cache, function_type, context)) is not None and is_stale(trace):
            if not cache.delete(trace.function_type, context):
                return None
        return trace

    function_cache.FunctionCache.lookup = lookup_fresh
    function_cache.FunctionCache.add = add_with_date


def variable_behind(variable: keras.Variable) -> tf.Variable:
    """TensorFlow's variable, whatever scope is open."""
    return variable._value


def widen_variable(variable: keras.Variable) -> None:
    """Gives it a float32 variable of TensorFlow's in place of its own, even during a trace."""
    old = variable_behind(variable)
    set_replaced(variable, True)
    if graph := function_graph():  # the trace may have read it, and will still run once
        graph.add_to_collection("tf_mixed_replaced", old)
    strategy = None if tf.distribute.has_strategy() else getattr(old, "distribute_strategy", None)
    scope = strategy.scope() if strategy else contextlib.nullcontext()
    with tf.init_scope(), not_recorded(), without_retracing(), scope:
        variable._dtype = "float32"
        variable._initialize(tf.cast(getattr(old, "values", [old])[0], tf.float32))


# These call the trace that a `tf.function` has just chosen, or the gradient of a function.
_CALLERS_OF_TRACES = frozenset(
    {"call_function", "_call", "_backward_function_wrapper", "_rewrite_forward_and_call_backward"}
)


def after_function_calls(note: Callable[[tf.Graph, bool], None]) -> None:
    """Calls `note(graph, is_frozen)` after each call of a traced function.

    It is frozen if `traced_as` has no effect on it, as on a concrete or a loaded function.
    """
    original = concrete_function.ConcreteFunction._call_flat

    def call_flat(function: Any, *args: Any, **kwargs: Any) -> Any:
        outputs = original(function, *args, **kwargs)
        note(function.graph, sys._getframe(1).f_code.co_name not in _CALLERS_OF_TRACES)
        return outputs

    concrete_function.ConcreteFunction._call_flat = call_flat


def functions_run_eagerly() -> contextlib.AbstractContextManager[None]:
    """Runs this thread's `tf.function`s eagerly. Compiled ones stay so: only XLA has some ops."""
    kind, thread = polymorphic_function.Function, threading.get_ident()
    original = kind._run_functions_eagerly

    def can_be_eager(function: Any) -> bool:
        """Vectorization needs the graph of its own function."""
        module = getattr(function.python_function, "__module__", None) or ""
        return not (function._jit_compile or ".parallel_for." in module)

    is_eager = property(
        lambda f: original.fget(f) or (threading.get_ident() == thread and can_be_eager(f))
    )
    return scopes.patched(kind, "_run_functions_eagerly", is_eager)


@contextlib.contextmanager
def variables_restored() -> Iterator[None]:
    """Takes back what this thread writes eagerly to TensorFlow's variables in a block.

    Each write asks for the variable's handle. A value that is read then is not copied.
    """
    kind, thread = resource_variable_ops.BaseResourceVariable, threading.get_ident()
    original, saved = kind.handle, dict[int, tuple[tf.Tensor, tf.Tensor]]()

    def handle(variable: Any) -> Any:
        found = original.fget(variable)
        is_new = threading.get_ident() == thread and id(found) not in saved
        if is_new and tf.executing_eagerly() and tf.raw_ops.VarIsInitializedOp(resource=found):
            with not_recorded():
                saved[id(found)] = (
                    found,
                    tf.raw_ops.ReadVariableOp(resource=found, dtype=variable.dtype),
                )
        return found

    try:
        with scopes.patched(kind, "handle", property(handle)):
            yield
    finally:
        for resource, value in saved.values():
            tf.raw_ops.AssignVariableOp(resource=resource, value=value)


def on_first_replica() -> contextlib.AbstractContextManager[object]:
    """Has a strategy's variables stand for their first copies, even in the strategy's scope."""
    manager: contextlib.AbstractContextManager[object] = distribute_lib.UpdateContext(0)
    return manager if tf.distribute.in_cross_replica_context() else contextlib.nullcontext()


def op_gradients(
    op_type: str, inputs: Sequence[Any], attributes: dict[str, Any], upstream: tf.Tensor
) -> Sequence[tf.Tensor | None]:
    """TensorFlow's gradient for an op that was never run. It must not need the op's output."""

    def attribute(name: str) -> Any:
        value = attributes[name]
        return value.encode() if isinstance(value, str) else value

    op = types.SimpleNamespace(inputs=list(inputs), get_attr=attribute, skip_input_indices=None)
    gradients: Sequence[tf.Tensor | None] = ops._gradient_registry.lookup(op_type)(op, upstream)
    return gradients


@contextlib.contextmanager
def after_each_op(note: Callable[[str, Sequence[Any], Sequence[Any]], None]) -> Iterator[None]:
    """Calls `note(op type, inputs, outputs)` for each op that this thread runs eagerly."""

    def callback(op_type: Any, inputs: Any, _: Any, outputs: Any, *a: Any, **k: Any) -> None:
        if tf.executing_eagerly():
            note(tf.compat.as_str(op_type), inputs, outputs)

    op_callbacks.add_op_callback(callback)
    try:
        yield
    finally:
        op_callbacks.remove_op_callback(callback)


_RANDOM_OPS = (
    (gen_random_ops, "random_uniform", "uniform"),
    (gen_random_ops, "random_standard_normal", "normal"),
    (gen_random_ops, "truncated_normal", "truncated"),
    (gen_stateless_random_ops_v2, "stateless_random_uniform_v2", "uniform"),
    (gen_stateless_random_ops_v2, "stateless_random_normal_v2", "normal"),
    (gen_stateless_random_ops_v2, "stateless_truncated_normal_v2", "truncated"),
)


@contextlib.contextmanager
def random_ops_by(draw: Callable[[str, Any, tf.DType], tf.Tensor]) -> Iterator[None]:
    """Has `draw(distribution, shape, dtype)` stand in for this thread's eager random floats."""
    thread = threading.get_ident()

    def diverted(original: Any, distribution: str, *args: Any, **kwargs: Any) -> tf.Tensor:
        if threading.get_ident() != thread or not tf.executing_eagerly():
            return original(*args, **kwargs)
        given = inspect.signature(original).bind(*args, **kwargs).arguments
        return draw(distribution, given["shape"], given.get("dtype", tf.float32))

    with contextlib.ExitStack() as stack:
        for module, name, distribution in _RANDOM_OPS:
            original = getattr(module, name)
            function = functools.partial(diverted, original, distribution)
            functools.update_wrapper(function, original)  # a nested block reads the signature
            stack.enter_context(scopes.patched(module, name, function))
        yield


def element_dtype(tensor: tf.Tensor) -> tf.DType | None:
    """The dtype of a tensor, or of the elements of a tensor list. None if that is not known."""
    if tensor.dtype != tf.variant:
        return tensor.dtype
    elements = handle_data_util.get_resource_handle_data(tensor).shape_and_type
    return tf.as_dtype(elements[0].dtype) if len(elements) == 1 and elements[0].dtype else None


def apply_reduced(optimizer: keras.Optimizer, gradients: Sequence[Any], variables: Any) -> None:
    """`optimizer.apply`, also in the cross-replica context of a strategy.

    There it finds no replica context and so does not reduce the gradients a second time, and its
    conditionals (accumulation, EMA) hold no `merge_call`, which TensorFlow forbids.
    """
    with contextlib.ExitStack() as stack:
        if tf.distribute.has_strategy():
            extended = tf.distribute.get_strategy().extended
            stack.enter_context(scopes.shadowed(extended, "_use_merge_call", lambda: False))
        optimizer.apply(gradients, variables)


def members(optimizer: keras.Optimizer) -> list[keras.Optimizer]:
    """The optimizers that do the work: those of a `MultiOptimizer`, or `optimizer` itself."""
    return list(getattr(optimizer, "optimizers", [optimizer]))


def innermost(optimizer: Any) -> Any:
    """What a loss-scale optimizer wraps. Anything else as it is."""
    is_wrapper = isinstance(optimizer, keras.optimizers.LossScaleOptimizer)
    return optimizer.inner_optimizer if is_wrapper else optimizer


def epsilon_of(optimizer: keras.Optimizer) -> float:
    """What Adam and its like add to the size of a gradient. 0 for the others."""
    return float(getattr(innermost(optimizer), "epsilon", 0))


def is_overwritten(variable: Any) -> bool:
    """Whether its "gradient" is its next value, as for the scales of a float8 layer."""
    return bool(getattr(variable, "overwrite_with_gradient", False))


def known_variables(optimizer: keras.Optimizer) -> list[Any]:
    """The variables that `optimizer` was built for."""
    return list(optimizer._trainable_variables)


def variable_index(optimizer: keras.Optimizer, variable: Any) -> int | None:
    """The position of `variable` in `known_variables`, or None for anything else."""
    if not isinstance(variable, keras.Variable | tf.Variable):
        return None
    index: int | None = optimizer._trainable_variables_indices.get(optimizer._var_key(variable))
    return index


def raw_iterations(optimizer: keras.Optimizer) -> keras.Variable:
    """The number of `apply` calls, which `iterations` divides by the accumulation steps."""
    return optimizer._iterations


def moving_averages(optimizer: keras.Optimizer) -> list[tuple[Any, keras.Variable]]:
    """The (variable, average) pairs of an optimizer with `use_ema=True`."""
    averages = getattr(optimizer, "_model_variables_moving_average", [])
    pairs = zip(known_variables(optimizer), averages, strict=False)
    return [(variable, average) for variable, average in pairs if average is not None]


def slots(optimizer: keras.Optimizer, variable: Any) -> list[keras.Variable]:
    """The moments, averages and the like that `optimizer` keeps for one variable."""
    found = []
    for member in members(innermost(optimizer)):
        if (index := variable_index(member, variable)) is None:
            continue
        known = member._trainable_variables
        lists = (v for v in vars(member).values() if isinstance(v, list) and len(v) == len(known))
        others = [v for v in lists if v is not known and v is not member._variables]
        found += [v[index] for v in others if isinstance(v[index], keras.Variable)]
    return found


def has_schedule(optimizer: keras.Optimizer) -> bool:
    """Whether a learning rate follows from the count of iterations."""
    schedule = keras.optimizers.schedules.LearningRateSchedule
    return any(isinstance(m._learning_rate, schedule) for m in members(innermost(optimizer)))


def has_settable_rate(optimizer: keras.Optimizer) -> bool:
    """False if a schedule or a function gives its learning rate."""
    return not any(callable(m._learning_rate) for m in members(innermost(optimizer)))


def is_seed(variable: Any) -> bool:
    """Whether it is the state of a `SeedGenerator`, or the `tf.Variable` behind that."""
    return "seed_generator_state" in variable.name


def track_in_checkpoints(owner: Any, name: str, variable: keras.Variable) -> None:
    """Makes `variable` part of what `tf.train.Checkpoint` saves and restores for `owner`."""
    owner._track_trackable(variable, name=name, overwrite=True)


def export_with(owner: Any, variables: Callable[[], Sequence[tf.Variable]]) -> None:
    """Has a SavedModel hold variables that its functions capture. Checkpoints leave them out."""

    def children(save_type: Any = "checkpoint", **kwargs: Any) -> dict[str, Any]:
        found = dict(type(owner)._trackable_children(owner, save_type, **kwargs))
        if save_type == "savedmodel":
            found.update({f"scratch_{i}": variable for i, variable in enumerate(variables())})
        return found

    vars(owner)["_trackable_children"] = children


def compiled_with(model: keras.Layer, name: Literal["optimizer", "loss"]) -> Any:
    """Its optimizer or its loss, or None unless it is a compiled model."""
    return getattr(model, name, None)


_SEQUENCES = (list, tuple, data_structures._TupleWrapper)
_MAPPINGS = (dict, data_structures._DictWrapper)
_MOST_ITEMS = 256  # of one container. A longer one holds data, such as a vocabulary.


def optimizers_of(model: keras.Model) -> list[keras.Optimizer]:
    """`model.optimizer` and any others that the model holds, as a GAN does."""
    held = [compiled_with(model, "optimizer"), *vars(model).values()]
    found = (optimizer for value in held for optimizer in _optimizers_in(value, depth=2))
    return list({id(optimizer): optimizer for optimizer in found}.values())


def _optimizers_in(value: Any, depth: int) -> Iterator[keras.Optimizer]:
    # `isinstance` would ask the value for its class, and so wake a lazy proxy or raise.
    if issubclass(kind := type(value), keras.Optimizer):
        yield value
    elif depth and issubclass(kind, (*_SEQUENCES, *_MAPPINGS)):
        items = value.values() if issubclass(kind, _MAPPINGS) else value
        for item in list(itertools.islice(items, _MOST_ITEMS)):
            yield from _optimizers_in(item, depth - 1)


def symbolic_inputs(model: keras.Layer) -> list[keras.KerasTensor]:
    """The flat inputs of a functional or a built sequential model. Any other has none."""
    return list(getattr(model, "inputs", None) or ())


def input_structure(model: keras.Model) -> Any:
    """Those inputs as the model was given them, or None."""
    return getattr(model, "input", None)


def output_names(model: keras.Model) -> list[str]:
    """Those of a functional model. Any other has none."""
    return list(getattr(model, "output_names", None) or ())


def on_epoch_logs(
    model: keras.Model, edit: Callable[[Any, Callable[[Any], Any]], Any] | None
) -> None:
    """Has `fit` and `evaluate` take their final logs from `edit(last logs, Keras's own way)`."""
    vars(model).pop("_get_metrics_result_or_logs", None)
    if edit is not None:
        original = model._get_metrics_result_or_logs
        vars(model)["_get_metrics_result_or_logs"] = lambda logs: edit(logs, original)


def final_logs_edited(
    model: keras.Model, edit: Callable[[Any], Any]
) -> contextlib.AbstractContextManager[None]:
    """Has `evaluate` pass its final logs through `edit`, in a block."""
    original = model._get_metrics_result_or_logs
    return scopes.shadowed(model, "_get_metrics_result_or_logs", lambda x: edit(original(x)))


def single_metrics(model: keras.Model) -> list[keras.Metric]:
    """Its metrics, with those that it was compiled with in place of their holder."""
    holder = model._compile_metrics if model.compiled else None
    return [
        m for metric in model.metrics for m in (holder.metrics if metric is holder else [metric])
    ]


def restored_epoch(model: keras.Model) -> int | None:
    """Where `BackupAndRestore` has `fit` begin."""
    epoch: int | None = model._initial_epoch
    return epoch


def set_restored_epoch(model: keras.Model, epoch: int) -> None:
    model._initial_epoch = epoch


def vocabulary_of(layer: keras.Layer) -> list[Any]:
    return list(layer.get_vocabulary()) if hasattr(layer, "get_vocabulary") else []


def run_one_step_after(op: tf.Operation, earlier: Sequence[tf.Operation]) -> None:
    """Has `op` wait for an empty op that waits for others. Their graph must still be open."""
    with op.graph.control_dependencies(earlier):
        between = tf.no_op()
    between._set_attr("_grappler_do_not_remove", tf.compat.v1.AttrValue(b=True))
    op._add_control_input(between)


def own_policy(layer: keras.Layer) -> keras.DTypePolicy:
    """Its policy, also where that is one entry of a map."""
    policy = layer.dtype_policy
    if not isinstance(policy, keras.dtype_policies.DTypePolicyMap):
        return policy
    return policy[layer.path] if layer.path else policy.default_policy


def set_own_policy(layer: keras.Layer, policy: keras.DTypePolicy) -> None:
    """Unlike Keras's setter, it changes no map that other layers share, and quantizes nothing."""
    vars(layer)["_dtype_policy"] = policy


def attributes_with_dtypes(model: keras.Layer) -> list[dict[str, Any]]:
    """Those of its layers, and of the ops and symbolic tensors of its functional models."""
    items: dict[int, Any] = {id(layer): layer for layer in all_layers(model)}
    for graph in [x for x in items.values() if isinstance(x, keras.Function)]:
        for node in (node for nodes in graph._nodes_by_depth.values() for node in nodes):
            items |= {id(item): item for item in (node.operation, *node.outputs)}
    ops = [x for x in items.values() if not isinstance(x, keras.Layer | keras.KerasTensor)]
    configs = [op._auto_config.config for op in ops if hasattr(op._auto_config, "config")]
    return [*(item.__dict__ for item in items.values()), *configs]


def kernel_under_adapter(layer: keras.Layer) -> keras.Variable | None:
    """The kernel without its adapter, if the layer has LoRA."""
    return vars(layer).get("_kernel") if vars(layer).get("lora_enabled") else None


def adapter_settings(layer: keras.Layer) -> tuple[int, float] | None:
    """The arguments of `enable_lora`, if the layer has LoRA."""
    return (layer.lora_rank, layer.lora_alpha) if vars(layer).get("lora_enabled") else None


def rounds_inputs_of_logits(layer: keras.Layer) -> bool:
    """Whether it is a reversible embedding that, being quantized, passes no true gradient on."""
    return bool(vars(layer).get("inputs_quantizer")) and hasattr(layer, "tie_weights")


_Context = Callable[[], contextlib.AbstractContextManager[None]]
_GRADIENT_CONTEXT = contextvars.ContextVar[Callable[[], _Context] | None]("context", default=None)


def keras_gradients_under(
    choose: Callable[[], _Context] | None,
) -> contextlib.AbstractContextManager[None]:
    """Calls `choose` after each forward pass for which Keras's own code defines a gradient.

    That gradient then runs under the context that was chosen.
    """
    _wrap_custom_gradient()
    return scopes.assigned(_GRADIENT_CONTEXT, choose)


@functools.cache
def _wrap_custom_gradient() -> None:
    original = keras.src.ops.custom_gradient

    @tf.autograph.experimental.do_not_convert
    def custom_gradient(function: Callable[..., Any]) -> Any:
        if (choose := _GRADIENT_CONTEXT.get()) is None:
            return original(function)

        @tf.autograph.experimental.do_not_convert
        def forward(*args: Any) -> Any:
            result, backward = function(*args)
            context = choose()

            def gradient(upstream: Any) -> Any:
                own = backward
                if in_xla():  # else XLA keeps each kernel that the forward pass has dequantized
                    upstream, *weights = shared_barrier([upstream, *args[1:]])
                    own = function(args[0], *weights)[1]
                with context():
                    return own(upstream)

            return result, gradient

        return original(forward)

    keras.src.ops.custom_gradient = custom_gradient


def all_layers(model: keras.Layer) -> list[keras.Layer]:
    """`model` and the layers in it at any depth, each once, parents first."""
    return list(model._flatten_layers())


def is_keras_layer(layer: keras.Layer) -> bool:
    """Whether it is exactly one of Keras's own layers, and no model."""
    return type(layer).__module__.startswith("keras.src.layers")


def _is_preprocessing(layer: keras.Layer) -> bool:
    """Whether it is one of Keras's layers that see data before that is normalized."""
    return type(layer).__module__.startswith("keras.src.layers.preprocessing")


def preprocessor_of(model: keras.Layer) -> keras.Layer | None:
    """That of a task of KerasHub, whose `fit` passes all data through `preprocess_samples`."""
    return getattr(model, "preprocessor", None) if hasattr(model, "preprocess_samples") else None


def preprocessing_layers(model: keras.Layer) -> list[keras.Layer]:
    layers = all_layers(model)
    of_tasks = [found for x in layers if isinstance(found := preprocessor_of(x), keras.Layer)]
    return [
        *filter(_is_preprocessing, layers),
        *(x for layer in of_tasks for x in all_layers(layer)),
    ]


def method_that_runs(layer: keras.Layer) -> str:
    return "quantized_call" if layer.quantization_mode else "call"


def has_own_constructor(model: keras.Layer) -> bool:
    """Whether it is a functional model that makes its own graph, as KerasHub's do."""
    is_functional = isinstance(model, functional.Functional)
    return is_functional and not functional.functional_like_constructor(type(model))


def has_own_from_config(layer: keras.Layer) -> bool:
    return not type(layer).from_config.__module__.startswith("keras.")


def activation_name(layer: keras.Layer) -> str:
    return str(getattr(getattr(layer, "activation", None), "__name__", ""))


def draws_random_numbers(layer: keras.Layer) -> bool:
    return hasattr(layer, "seed_generator")


def has_assets(layer: keras.Layer) -> bool:
    """Whether it saves files, such as a vocabulary."""
    return hasattr(layer, "save_assets")


def child_layers(layer: keras.Layer) -> list[keras.Layer]:
    return list(layer._flatten_layers(include_self=False, recursive=False))


def own_weights(layer: keras.Layer) -> list[keras.Variable]:
    """The weights that `layer` made itself, not those of its children."""
    return [*layer._trainable_variables, *layer._non_trainable_variables]


def own_statistics(layer: keras.Layer) -> list[keras.Variable]:
    """Own weights that were created non-trainable, as opposed to frozen later."""
    return list(layer._non_trainable_variables)


def producer(tensor: keras.KerasTensor) -> tuple[Any, list[keras.KerasTensor]]:
    """The layer or operation that made a symbolic tensor, and its inputs in that call."""
    operation, node_index, _ = tensor._keras_history
    return operation, list(operation._inbound_nodes[node_index].input_tensors)


def retyped(
    item: keras.KerasTensor | keras.layers.InputLayer, dtype: str
) -> contextlib.AbstractContextManager[None]:
    """Gives a symbolic tensor or an input layer another dtype for a while."""
    return scopes.patched(item, "_dtype", dtype)


def copy_lambda(layer: keras.layers.Lambda) -> keras.layers.Lambda:
    arguments = (layer.function, layer._output_shape, layer.mask, layer.arguments)
    return keras.layers.Lambda(*arguments, name=layer.name)


def copy_remat_mode(original: keras.Layer, copy: keras.Layer) -> None:
    """A layer takes it from the `RematScope` in which it is made, and its config lacks it."""
    copy._remat_mode = original._remat_mode


def has_own_train_step(model: keras.Model) -> bool:
    return getattr(model.train_step, "__func__", None) is not keras.Model.train_step


def build_symbolically(model: keras.Model, batch: Any) -> None:
    """Creates the weights, metrics and optimizer state of a compiled model, and runs nothing."""
    model._symbolic_build(data_batch=batch)


def replace_optimizer(model: keras.Model, optimizer: keras.Optimizer) -> None:
    """Changes a compiled model's optimizer, also in what `model.save` will write."""
    model.optimizer = model._compile_config.config["optimizer"] = optimizer
    model.train_function = None


def velocities(optimizer: keras.Optimizer) -> list[keras.Variable]:
    """The momentum buffers of SGD and RMSprop, which have the learning rate folded in."""
    if not getattr(optimizer, "momentum", 0):
        return []
    buffers = getattr(optimizer, "momentums", None) or getattr(optimizer, "_momentums", [])
    return [buffer for buffer in buffers if buffer is not None]


def in_stateless_scope() -> bool:
    return bool(stateless_scope.in_stateless_scope())


class BatchNormalizationWithMoments(keras.layers.BatchNormalization):
    """Abstract: opens the place where batch normalization computes its statistics."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        if not hasattr(super(), "_moments"):
            raise RuntimeError(
                f"{type(self).__name__} cannot work with Keras {keras.__version__}, whose batch "
                "normalization has changed. Upgrade tf-mixed."
            )

    def moments(self, inputs: tf.Tensor, mask: Any, axes: list[int]) -> Any:
        """The mean and variance, or None to leave them to Keras."""
        raise NotImplementedError

    def _moments(self, inputs: tf.Tensor, mask: Any) -> Any:
        return self.moments(inputs, mask, self._reduction_axes) or super()._moments(inputs, mask)
