"""Everything in TensorFlow and Keras that the package replaces, and the only means to do so.

An import replaces nothing. A feature installs its patches when it first needs them, and each of
them hands a model that has nothing of ours on to the original.
"""

from __future__ import annotations

import collections
import contextlib
import enum
import functools
import inspect
import pkgutil
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import tensorflow as tf


class Scope(enum.Enum):
    PROCESS = "for good"
    BLOCK = "until the last thread that needs it is done"
    INSTANCE = "on one model, layer, optimizer or callback, and on no class"


class Patch(NamedTuple):
    targets: str  # separated by spaces: dotted paths, types of ops, or an instance's attributes
    scope: Scope
    installed_by: str  # features, separated by spaces
    reason: str


_TF = "tensorflow.python"
_FUNCTIONS = f"{_TF}.eager.polymorphic_function"
_CACHE = "tensorflow.core.function.polymorphism.function_cache.FunctionCache"
FIT, EVALUATE = "keras.Model.fit", "keras.Model.evaluate"
MAKE_TRAIN_FUNCTION = "keras.Model.make_train_function"
MAKE_OTHER_FUNCTIONS = ("keras.Model.make_test_function", "keras.Model.make_predict_function")
TRAIN_BEGIN = "keras.callbacks.CallbackList.on_train_begin"
PREDICT_BEGIN = "keras.callbacks.CallbackList.on_predict_begin"
CACHE_LOOKUP, CACHE_ADD = f"{_CACHE}.lookup", f"{_CACHE}.add"
TRACE_CONTEXT = f"{_FUNCTIONS}.function_context.make_function_context"
FUNCTION_CALL = f"{_FUNCTIONS}.concrete_function.ConcreteFunction._call_flat"
GRADIENT_LOOKUP = f"{_TF}.framework.ops.get_gradient_function"
EXPORTED_OPS = f"{_TF}.saved_model.save._iterate_op_types"
VECTORIZERS = f"{_TF}.ops.parallel_for.pfor._pfor_converter_registry"
VECTORIZED_COPY = f"{_TF}.ops.parallel_for.pfor._create_op"
KERAS_GRADIENT, OPTIMIZER_BUILD = "keras.src.ops.custom_gradient", "keras.Optimizer.build"
RUNS_EAGERLY = f"{_FUNCTIONS}.polymorphic_function.Function._run_functions_eagerly"
VARIABLE_HANDLE = f"{_TF}.ops.resource_variable_ops.BaseResourceVariable.handle"
DEFINE_FUNCTION = f"{_FUNCTIONS}.tracing_compilation._maybe_define_function"
_SAVING, _BACKUP = "keras.src.saving.saving_lib", "keras.callbacks.BackupAndRestore"
SAVE_STATE, LOAD_STATE = f"{_SAVING}._save_state", f"{_SAVING}._load_state"
LOAD_WEIGHTS = f"{_SAVING}.load_weights_only"
_LEGACY, SET_WEIGHTS = "keras.src.legacy.saving.legacy_h5_format", "keras.Layer.set_weights"
SAVES = (f"{_SAVING}.save_model", f"{_SAVING}.save_weights_only", f"{_LEGACY}.save_model_to_hdf5")
LEGACY_LOADS = tuple(f"{_LEGACY}.load_weights_from_hdf5_group{way}" for way in ("", "_by_name"))
BACKUP_SAVE, BACKUP_LOAD = f"{_BACKUP}._save_model", f"{_BACKUP}._load_model"
CHECKPOINT_BIND = f"{_TF}.checkpoint.restore.CheckpointPosition.bind_object"
MOMENTS = "keras.layers.BatchNormalization._moments"
NORM_LOAD = "keras.layers.BatchNormalization.load_own_variables"
TAPE_GRADIENT, ADD_LOSS = "tensorflow.GradientTape.gradient", "keras.Layer.add_loss"
TAPE_ENTRIES = tuple(
    f"tensorflow.{x}.__enter__" for x in ("GradientTape", "autodiff.ForwardAccumulator")
)
EAGER_CALL = f"{_TF}.eager.context.Context.call_function"
CUSTOM_GRADIENTS = tuple(
    f"{_TF}.ops.custom_gradient._{x}_mode_decorator" for x in ("eager", "graph")
)

TABLE = (
    Patch(
        f"""{FIT} {EVALUATE} {MAKE_TRAIN_FUNCTION} {" ".join(MAKE_OTHER_FUNCTIONS)} {TRAIN_BEGIN}
        {PREDICT_BEGIN}""",
        Scope.PROCESS,
        "optimizers autocast horovod diagnose",
        "An optimizer or a layer is never shown the model that holds it, nor a callback its list.",
    ),
    Patch(
        f"{SAVE_STATE} {LOAD_STATE} {LOAD_WEIGHTS} {CHECKPOINT_BIND}",
        Scope.PROCESS,
        "optimizers autocast horovod diagnose",
        "A file also holds what a resume needs: adapters, trained digits and `autocast`'s choices.",
    ),
    Patch(
        f"{' '.join(SAVES)} {BACKUP_SAVE} {BACKUP_LOAD}",
        Scope.PROCESS,
        "optimizers autocast horovod diagnose",
        "A kill or a full disk must not cost the file that was saved before.",
    ),
    Patch(
        f"{MOMENTS} {NORM_LOAD}",
        Scope.PROCESS,
        "horovod",
        "Keras's `synchronized=True` knows only the replicas of `tf.distribute`.",
    ),
    Patch(
        """BatchMatMulV2 BatchMatMulV3 Conv2D Conv2DBackpropFilter Conv2DBackpropInput Conv3D
        Conv3DBackpropFilterV2 Conv3DBackpropInputV2 DepthwiseConv2dNative
        DepthwiseConv2dNativeBackpropFilter DepthwiseConv2dNativeBackpropInput Einsum MatMul""",
        Scope.PROCESS,
        "autocast diagnose",
        "Eager code and users' own loops have no graph in which to rewrite a product.",
    ),
    Patch(
        f"{GRADIENT_LOOKUP} {EXPORTED_OPS} {VECTORIZERS} {VECTORIZED_COPY}",
        Scope.PROCESS,
        "autocast diagnose",
        "A product keeps its gradient when its graph is differentiated, exported or vectorized.",
    ),
    Patch(
        FUNCTION_CALL,
        Scope.PROCESS,
        "autocast diagnose",
        "A traced function runs its products without asking for them, and they must be counted.",
    ),
    Patch(
        TRACE_CONTEXT,
        Scope.PROCESS,
        "autocast diagnose to_mixed guard horovod",
        "A `tf.function` inside a model needs a trace for each precision in which that runs.",
    ),
    Patch(
        f"{CACHE_LOOKUP} {CACHE_ADD} {DEFINE_FUNCTION}",
        Scope.PROCESS,
        "autocast diagnose horovod",
        "A trace is dropped once a layer or a weight that it holds has changed its type.",
    ),
    Patch(
        "MaxPool ReluGrad",
        Scope.PROCESS,
        "autocast diagnose",
        "Their gradients get forms for which XLA stores no float32 tensor.",
    ),
    Patch(
        " ".join(CUSTOM_GRADIENTS),
        Scope.PROCESS,
        "autocast diagnose",
        "`keras.remat` would draw other masks, and count statistics and losses twice.",
    ),
    Patch(
        f"Reshape Transpose {OPTIMIZER_BUILD}",
        Scope.PROCESS,
        "16-bit-weights",
        "A frozen weight reaches its product in 16 bits, and a trained one gets float32 moments.",
    ),
    Patch(
        f"{SET_WEIGHTS} {' '.join(LEGACY_LOADS)}",
        Scope.PROCESS,
        "16-bit-weights",
        "Weights that were trained in float32 must not be rounded when they return.",
    ),
    Patch(
        KERAS_GRADIENT,
        Scope.PROCESS,
        "quantized-weights",
        "The gradient of an int8 or int4 layer has a product, which runs after the layer's call.",
    ),
    Patch(
        f"""{RUNS_EAGERLY} {VARIABLE_HANDLE} {TAPE_GRADIENT} RandomUniform RandomStandardNormal
        TruncatedNormal StatelessRandomUniformV2 StatelessRandomNormalV2
        StatelessTruncatedNormalV2""",
        Scope.BLOCK,
        "diagnose to_mixed guard horovod autocast",
        "An eager trial or recomputation repeats its draws, finds a step's losses, and is undone.",
    ),
    Patch(
        ADD_LOSS,
        Scope.BLOCK,
        "autocast",
        "In eager execution, a loss that a recomputed block adds is one of its outputs.",
    ),
    Patch(
        " ".join([*TAPE_ENTRIES, EAGER_CALL]),
        Scope.BLOCK,
        "autocast",
        "An eager block that opens a tape, or calls a function with state, is not recomputed.",
    ),
    Patch(
        "call quantized_call quantize",
        Scope.INSTANCE,
        "autocast diagnose to_mixed guard horovod",
        "A layer's products are diverted, or its tensors watched, while it runs.",
    ),
    Patch(
        "train_function test_function predict_function train_step _get_metrics_result_or_logs",
        Scope.INSTANCE,
        "optimizers autocast guard horovod",
        "The runner takes the steps of `fit`, the check sees batches, and callbacks edit logs.",
    ),
    Patch(
        "apply apply_gradients apply_unscaled scale_loss unscale_gradients get_config",
        Scope.INSTANCE,
        "autocast diagnose to_mixed",
        "For a while, a custom step updates nothing, or a model gives its whole config.",
    ),
    Patch(
        "_trackable_children _use_merge_call on_train_batch_end on_epoch_end on_train_end",
        Scope.INSTANCE,
        "optimizers guard",
        "An export holds scratch variables, a strategy reduces once, and a stop keeps its backup.",
    ),
)

Wrap = Callable[[Any], Any]  # from the original to what replaces it

_SCOPES = {target: patch.scope for patch in TABLE for target in patch.targets.split()}
_LOCK = threading.RLock()
_REPLACED: dict[str, list[tuple[Any, str, Any]]] = {}  # each owner, name and original
_USERS = collections.Counter[str]()


@functools.cache
def places_of(target: str) -> list[tuple[Any, str]]:
    """The owners and names under which it is found. An op also has one in `tf.raw_ops`."""
    owner, _, name = target.rpartition(".")
    if owner:
        return [(pkgutil.resolve_name(owner), name)]
    module = sys.modules[inspect.unwrap(getattr(tf.raw_ops, target)).__globals__["__name__"]]
    (function,) = (name for name in vars(module) if name.replace("_", "") == target.lower())
    return [(module, function), (tf.raw_ops, target)]


def install(target: str, wrap: Wrap, scope: Scope = Scope.PROCESS) -> Any:
    """Replaces a target of the table, unless that is done already, and returns the original."""
    if _SCOPES.get(target) is not scope:
        raise LookupError(f"Add {target} to the table in {__name__}, with {scope}.")
    with _LOCK:
        if target not in _REPLACED:
            found = [(owner, name, getattr(owner, name)) for owner, name in places_of(target)]
            replacement, _REPLACED[target] = wrap(found[0][2]), found
            for owner, name, _ in found:
                setattr(owner, name, replacement)
        return _REPLACED[target][0][2]


@contextlib.contextmanager
def installed(target: str, wrap: Wrap) -> Iterator[None]:
    """For a block. Other threads meet the replacement too, so it must ask whom it serves."""
    with _LOCK:
        install(target, wrap, Scope.BLOCK)
        _USERS[target] += 1
    try:
        yield
    finally:
        with _LOCK:
            _USERS[target] -= 1
            for owner, name, original in () if _USERS[target] else _REPLACED.pop(target):
                setattr(owner, name, original)
