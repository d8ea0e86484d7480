"""Everything that this package knows about TensorFlow's private parts, in one place."""

import contextlib
import ctypes
import functools
import platform
import types
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import tensorflow as tf

from keras_optx.interface import system
from keras_optx.interface.private import PrivateParts

_PYTHON = "tensorflow.python"
FOR_XLA = PrivateParts("XLA", is_deterministic=f"{_PYTHON}.framework.config:is_op_determinism_enabled")
FOR_NATIVE = PrivateParts("its native step", is_saving=f"{_PYTHON}.saved_model.save_context:in_save_context")
FOR_C_OPS = PrivateParts(
    "its native step without g++",
    OpList="tensorflow.core.framework.op_def_pb2:OpList",
    definition=f"{_PYTHON}.framework.op_def_registry:get",
    wrappers=f"{_PYTHON}.framework._pywrap_python_op_gen:GetPythonWrappers",
)
FOR_CUSTOM_CALLS = PrivateParts(
    "its native step under XLA",
    call_module="tensorflow.compiler.tf2xla.python.xla:call_module",
    at_its_bound="tensorflow.compiler.tf2xla.python.xla:remove_dynamic_dimension_size",
)
FOR_EAGER_SPEED = PrivateParts(
    "quick eager steps",
    f"{_PYTHON}.eager.polymorphic_function.concrete_function:ConcreteFunction._call_flat",
    f"{_PYTHON}.framework.ops:EagerTensor._datatype_enum",
    f"{_PYTHON}.framework.ops:EagerTensor._shape_tuple",
    context=f"{_PYTHON}.eager.context:context",
    Options=f"{_PYTHON}.eager.context:FunctionCallOptions",
)
FOR_PACKS = PrivateParts(
    "quick steps over many variables",
    "tensorflow:saved_model.experimental.TrackableResource._deserialization_dependencies",
    "tensorflow:saved_model.experimental.TrackableResource._export_to_saved_model_graph",
    add_resolver=f"{_PYTHON}.framework.auto_control_deps:register_acd_resource_resolver",
)
FOR_STRATEGIES = PrivateParts(
    "`tf.distribute`",
    f"{_PYTHON}.distribute.values:DistributedVariable._get",
    PerReplica=f"{_PYTHON}.distribute.values:PerReplica",
    create_variable=f"{_PYTHON}.ops.resource_variable_ops:default_variable_creator_v2",
)
FOR_SEEDS = PrivateParts(
    "resuming shuffled arrays", f"{_PYTHON}.eager.context:global_seed", context=f"{_PYTHON}.eager:context"
)
FOR_CHECKPOINTS = PrivateParts(
    "`tf.train.Checkpoint`",
    *(
        f"{_PYTHON}.checkpoint.restore:CheckpointPosition.{name}"
        for name in ("bind_object", "restore", "restore_uid", "value_tensors")
    ),
    *(
        f"{_PYTHON}.trackable.base:Trackable._{name}"
        for name in ("deferred_dependencies", "lookup_dependency", "maybe_initialize_trackable", "trackable_children")
    ),
)


def has_apple_gpu() -> bool:
    return platform.system() == "Darwin" and bool(tf.config.list_physical_devices("GPU"))


def may_use_xla() -> bool:
    """Whether Keras would use XLA. Apple's GPUs have none, and it is not always deterministic."""
    return not has_apple_gpu() and not FOR_XLA.absence and not FOR_XLA.is_deterministic()


@functools.cache
def _libraries() -> list[ctypes.CDLL]:
    return [ctypes.CDLL(str(path)) for path in Path(tf.sysconfig.get_lib()).glob(system.HERE.tensorflow_libraries)]


def address_of(name: str) -> int | None:
    """The address of one of TensorFlow's C functions, if TensorFlow exports it."""
    functions = (getattr(library, name) for library in _libraries() if hasattr(library, name))
    return ctypes.cast(next(functions, 0), ctypes.c_void_p).value


def wrappers_of(*names: str) -> Any:
    """A module with a function for each of these registered ops, as `tf.load_op_library` makes for a library's."""
    definitions = FOR_C_OPS.OpList(op=map(FOR_C_OPS.definition, names))
    module = types.ModuleType("keras_optx_ops")
    exec(FOR_C_OPS.wrappers(definitions.SerializeToString()), vars(module))
    return module


def call_module(text: str, platform: str, operands: Sequence[tf.Tensor], results: Sequence[Any]) -> list[tf.Tensor]:
    """Runs a StableHLO module inside the XLA program that is being traced."""
    types, shapes = [x.dtype for x in results], [x.shape for x in results]
    return FOR_CUSTOM_CALLS.call_module(operands, version=9, module=text, Tout=types, Sout=shapes, platforms=[platform])


def at_its_bound(x: tf.Tensor) -> tf.Tensor:
    """Under XLA, `x` with as many rows as it can ever have. The extra ones hold anything."""
    return FOR_CUSTOM_CALLS.at_its_bound(x, 0)


def is_saving_a_model() -> bool:
    return not FOR_NATIVE.absence and FOR_NATIVE.is_saving()


def own_copy(mirrored: tf.Variable) -> tf.Variable:
    """This replica's copy of a variable, inside `strategy.run`."""
    FOR_STRATEGIES.require()
    return mirrored._get()


def unwrapped(variable: tf.Variable) -> tf.Variable:
    """The variable within the wrappers of central storage and parameter servers, which cache reads and writes."""
    while "_v" in vars(variable):
        variable = variable._v
    return variable


def strategy_of(variable: tf.Variable) -> tf.distribute.Strategy | None:
    return getattr(variable, "distribute_strategy", None) or getattr(variable, "_distribute_strategy", None)


def shape_of(x: tf.Tensor) -> tuple[int | None, ...]:
    """A tensor's shape, many times faster than by way of a `TensorShape`."""
    return tuple(x.shape) if FOR_EAGER_SPEED.absence else x._shape_tuple()


def forms_of(eager_tensors: Sequence[tf.Tensor]) -> list[Any] | None:
    return None if FOR_EAGER_SPEED.absence else [(x._shape_tuple(), x._datatype_enum()) for x in eager_tensors]


def create_undistributed(next_creator: Any, **arguments: Any) -> tf.Variable:
    """A variable creator that passes by the strategy's."""
    return FOR_STRATEGIES.create_variable(**arguments)


def take_deferred(trackable: Any) -> dict[str, Any]:
    """Takes the positions of the children that a checkpoint has put off restoring, so that it never does."""
    FOR_CHECKPOINTS.require()
    deferred = trackable._deferred_dependencies
    positions = {name: max(own, key=lambda position: position.restore_uid) for name, own in deferred.items() if own}
    deferred.clear()
    return positions


def restore_saved(position: Any, variable: Any) -> None:
    variable._maybe_initialize_trackable()
    position.restore(variable)


def saved_layout(position: Any) -> tuple[str, tuple[int, ...]]:
    """The type and shape of a saved child that the checkpoint has not restored."""
    (key,) = (attribute.checkpoint_key for attribute in position.object_proto.attributes)
    return position.checkpoint.dtype_map[key].name, tuple(position.checkpoint.shape_map[key])


def take_saved(position: Any, on_behalf_of: Any) -> tf.Tensor:
    """Reads a saved child's value. The checkpoint then counts the child as restored to the variable."""
    position.bind_object(on_behalf_of)
    (value,) = position.value_tensors().values()
    return value


def call_unchecked(function: Any, tensors: list[tf.Tensor]) -> Any:
    """Calls a concrete function without checking its arguments, which takes longer than a small model's step."""
    if FOR_EAGER_SPEED.absence:
        return function(*tf.nest.pack_sequence_as(function.structured_input_signature[0], tensors))
    return function._call_flat(tensors, function.captured_inputs)


@contextlib.contextmanager
def call_options(executor: str, config: Any) -> Iterator[None]:
    """A scope in which this thread traces and calls functions for that executor and `ConfigProto`."""
    eager = FOR_EAGER_SPEED.context()
    usual, eager.function_call_options = eager.function_call_options, FOR_EAGER_SPEED.Options(executor, config)
    try:
        yield
    finally:
        eager.function_call_options = usual
