"""TensorFlow."""

import contextlib
import functools
import gc
import re
import secrets
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any
from unittest import mock

import keras
import numpy as np
import tensorflow as tf

from keras_optx.backends.base import DROPPED_BITS, Backend
from keras_optx.backends.types import Function, Rows, StepFunction, Tensor, Variable
from keras_optx.frameworks.tensorflow import graphs, internals, replicas
from keras_optx.frameworks.tensorflow.placement import TensorFlowPlacement, inner

_DTYPES = {dtype.name: dtype for dtype in (tf.float32, tf.float64, tf.float16, tf.bfloat16)}


class TensorFlowBackend(TensorFlowPlacement, Backend):
    name = "tensorflow"
    fit_keeps_its_trace = True
    has_strategies = finds_variables = has_sparse_lookups = has_uncompiled_graphs = True
    has_stateless_apply = False
    functions = {
        "add": lambda a, b: tf.raw_ops.AddV2(x=a, y=b),
        "subtract": lambda a, b: tf.raw_ops.Sub(x=a, y=b),
        "multiply": lambda a, b: tf.raw_ops.Mul(x=a, y=b),
        "divide": lambda a, b: tf.raw_ops.RealDiv(x=a, y=b),
        "negative": tf.negative,
        "abs": tf.abs,
        "sqrt": tf.sqrt,
        "exp": tf.exp,
        "expm1": tf.math.expm1,
        "log": tf.math.log,
        "tanh": tf.tanh,
        "floor": tf.floor,
        "power": tf.pow,
        "bitwise_and": tf.bitwise.bitwise_and,
        "bitwise_xor": tf.bitwise.bitwise_xor,
        "bitwise_right_shift": tf.bitwise.right_shift,
        "log1p": tf.math.log1p,
        "minimum": tf.minimum,
        "maximum": tf.maximum,
        "less": tf.less,
        "less_equal": tf.less_equal,
        "equal": tf.equal,
        "not_equal": tf.not_equal,
        "isfinite": tf.math.is_finite,
        "where": tf.where,
        "clip": tf.clip_by_value,
        "reshape": tf.reshape,
        "transpose": tf.transpose,
        "broadcast_to": tf.broadcast_to,
        "stack": tf.stack,
        "concatenate": tf.concat,
        "unstack": tf.unstack,
    }

    def __init__(self) -> None:
        self._owners: dict[int, weakref.ref[Variable]] = {}  # By the id of the `tf.Variable` inside.

    @functools.cached_property
    def scalar_dtype(self) -> str:  # type: ignore[override]
        """Apple's GPUs have no float64, and neither have most of Intel's, which TensorFlow calls XPUs."""
        return "float32" if internals.has_apple_gpu() or tf.config.list_physical_devices("XPU") else "float64"

    @property
    def portable_name(self) -> str:
        return "xla" if self.in_xla() or internals.may_use_xla() else "plain"

    def constant(self, value: Any, dtype: str) -> Tensor:
        return tf.constant(np.asarray(value, dtype))

    def dtype_of(self, x: Tensor) -> str:
        return getattr(x.dtype, "name", x.dtype)

    def native_host(self) -> Any:
        from keras_optx.frameworks.tensorflow.native import TensorFlowHost

        return TensorFlowHost()

    def checkpointing(self, engine: Any, io: Any) -> Any:
        from keras_optx.frameworks.tensorflow.checkpoint import Checkpointing

        return Checkpointing(engine, io)

    def cast(self, x: Tensor, dtype: str) -> Tensor:
        return x if x.dtype is _DTYPES.get(dtype) else tf.cast(x, dtype)

    def bitcast(self, x: Tensor, dtype: str) -> Tensor:
        return tf.bitcast(x, dtype)

    def sum(self, x: Tensor, axis: int | tuple[int, ...] | None = None) -> Tensor:
        return tf.reduce_sum(x, axis)

    def max(self, x: Tensor, axis: int | None = None) -> Tensor:
        return tf.reduce_max(x, axis)

    def product(self, a: Tensor, b: Tensor, transpose_a: bool = False, transpose_b: bool = False) -> Tensor:
        return tf.matmul(a, b, transpose_a, transpose_b)

    def bits_dropped_in_products(self) -> int:
        if tf.config.list_logical_devices("TPU"):
            return DROPPED_BITS["bf16"]
        has_tf32 = max(self.cuda_generations(), default=0) >= 8
        return DROPPED_BITS["tf32"] if has_tf32 and tf.config.experimental.tensor_float_32_execution_enabled() else 0

    def cuda_generations(self) -> list[int]:
        gpus = tf.config.get_visible_devices("GPU") if tf.test.is_built_with_cuda() else []
        details = map(tf.config.experimental.get_device_details, gpus)
        return [gpu["compute_capability"][0] for gpu in details if "compute_capability" in gpu]

    def eigh(self, x: Tensor) -> tuple[Tensor, Tensor]:
        # cuSOLVER can fail on a float32 matrix of low rank, and a graph could not catch the error.
        wide = x if self.in_xla() or self.is_cpu_only() else self.cast(x, self.scalar_dtype)
        values, vectors = self._decomposed(x, with_values=True) or tf.linalg.eigh(wide)
        return tf.cast(values, x.dtype), tf.cast(vectors, x.dtype)

    def orthonormal(self, x: Tensor) -> Tensor:
        return (self._decomposed(x, with_values=False) or tf.linalg.qr(x))[0]

    def _decomposed(self, x: Tensor, with_values: bool) -> Sequence[Tensor] | None:
        from keras_optx.frameworks.tensorflow import decompositions

        return decompositions.natively(x, with_values) if self.in_xla() else None

    def sorted_along(self, x: Tensor, keys: Tensor, axis: int) -> Tensor:
        return tf.gather(x, tf.argsort(keys, stable=True), axis=axis, batch_dims=1)

    def broadcast_like(self, x: Tensor, model: Tensor) -> Tensor:
        return x if tuple(x.shape) == tuple(model.shape) else tf.broadcast_to(x, tf.shape(model))

    def gather(self, x: Tensor, indices: Tensor, axis: int = 0) -> Tensor:
        return tf.gather(x, tf.minimum(indices, x.shape[axis] - 1), axis=axis)

    def as_pairs(self, x: Tensor) -> Tensor:
        return tf.stack([tf.math.real(x), tf.math.imag(x)], -1)

    def as_complex(self, pairs: Tensor) -> Tensor:
        return tf.complex(*tf.unstack(pairs, axis=-1))

    def sparse(self, indices: Tensor, values: Tensor, shape: Sequence[int]) -> Any:
        return tf.IndexedSlices(values, indices, tf.constant(shape))

    def sum_duplicates(self, gradient: Rows, row_count: int) -> Rows:
        indices = tf.cast(gradient.indices, tf.int64)
        indices = tf.where((indices >= 0) & (indices < row_count), indices, row_count)
        if row_count < tf.int32.max:
            indices = tf.cast(indices, tf.int32)
        count = tf.size(indices)
        order = tf.argsort(indices, stable=True)
        rows = tf.gather(indices, order)
        starts_run = tf.not_equal(rows, tf.pad(rows, [[1, 0]], constant_values=-1)[:-1])
        run = tf.cumsum(tf.cast(starts_run, tf.int32)) - 1
        unique = tf.minimum(tf.math.unsorted_segment_min(rows, run, count), row_count)
        sums = tf.math.unsorted_segment_sum(tf.gather(gradient.values, order), run, count)
        if self.portable_name == "xla":
            return Rows(unique, sums)
        return Rows(*(tf.boolean_mask(part, unique < row_count) for part in (unique, sums)))

    def sort_rows(self, indices: Tensor) -> Tensor:
        # A negative row is dropped whatever its value, and the sort's arithmetic must not overflow.
        indices = tf.clip_by_value(tf.cast(indices, tf.int64), -1, 1 << 62)
        positions = tf.cast(tf.argsort(indices, stable=True), tf.int64)
        return tf.stack([tf.gather(indices, positions), positions])

    def dense(self, gradient: Rows, shape: Sequence[int]) -> Tensor:
        return tf.scatter_nd(tf.cast(gradient.indices, tf.int64)[:, None], gradient.values, shape)

    def scatter(self, x: Tensor, indices: Tensor, rows: Tensor) -> Tensor:
        # XLA drops indices that are out of range, and works in place. Without it, `sum_duplicates` has left none.
        return tf.tensor_scatter_nd_update(x, indices[:, None], rows)

    def is_variable(self, candidate: object) -> bool:
        return isinstance(candidate, keras.Variable | tf.Variable)

    def resource(self, variable: Variable) -> tf.Variable:
        """The `tf.Variable` of one that has a single copy here."""
        return self.copies(variable)[0]

    def identity(self, variable: Variable) -> int:
        return id(inner(variable))

    def read(self, variable: Variable) -> Tensor:
        return tf.convert_to_tensor(variable.value if isinstance(variable, keras.Variable) else variable)

    def write(self, variable: Variable, value: Tensor) -> None:
        for copy in self.copies(variable):
            tf.raw_ops.AssignVariableOp(resource=copy.handle, value=value, validate_shape=True)

    def add(self, variable: Variable, increment: Tensor) -> None:
        increment = np.full(variable.shape, increment).tolist() if isinstance(increment, int) else increment
        for copy in self.copies(variable):
            tf.raw_ops.AssignAddVariableOp(resource=copy.handle, value=tf.convert_to_tensor(increment, copy.dtype))

    def _to_host(self, x: Tensor) -> np.ndarray:
        return x.numpy()  # Through Keras, TensorFlow 2.19 fails on a single bfloat16 number.

    def gradient(self, given: Any, shape: tuple[int, ...], dtype: str, name: str) -> Tensor | Rows:
        if type(given) is tf.__internal__.EagerTensor:
            return given if given.dtype is _DTYPES.get(dtype) else self.converted(given, dtype)
        if isinstance(given, tf.IndexedSlices):
            indices, values = tf.convert_to_tensor(given.indices), tf.convert_to_tensor(given.values)
            if indices.dtype.is_integer and indices.dtype != tf.int32:
                indices = tf.cast(indices, tf.int64)
            return Rows(
                _with_shape(indices, (None,), name),
                _with_shape(self.converted(values, dtype), (None, *shape[1:]), name),
            )
        if isinstance(given, tf.SparseTensor):
            given = tf.scatter_nd(given.indices, given.values, given.dense_shape)
        if not isinstance(given, tf.Tensor):
            given = tf.convert_to_tensor(given, dtype_hint=None if np.iscomplexobj(given) else dtype)
        return _with_shape(self.converted(given, dtype), shape, name)

    def form(self, shape: tuple[int, ...], dtype: str) -> Hashable:
        return shape, tf.as_dtype(dtype).as_datatype_enum

    def forms_of(self, given: Sequence[Any]) -> list[Hashable] | None:
        return internals.forms_of(given) if set(map(type, given)) == {tf.__internal__.EagerTensor} else None

    shape_of = staticmethod(internals.shape_of)

    def differentiate(
        self, loss_fn: Callable[[], Tensor], variables: Sequence[Variable] | None, scale: Callable[[Tensor], Tensor]
    ) -> tuple[Tensor, Sequence[Any], Sequence[Variable]]:
        with tf.GradientTape() as tape:
            for variable in variables or ():
                tape.watch(inner(variable))
            loss = loss_fn()
            scaled = scale(loss)
        if variables is None:
            variables = [owner for owner in self._keras_variables(tape.watched_variables()) if owner.trainable]
        return loss, tape.gradient(scaled, [inner(variable) for variable in variables]), variables

    @tf.autograph.experimental.do_not_convert
    def _keras_variables(self, resources: Sequence[tf.Variable]) -> list[Variable]:
        """A tape sees `tf.Variable`s, which lack the path, constraint and trainability of those around them."""

        def owner(resource: tf.Variable) -> Variable | None:
            found = self._owners[id(resource)]() if id(resource) in self._owners else None
            return found if found is not None and inner(found) is resource else None

        if any(owner(resource) is None for resource in resources):
            wrappers = [found for found in gc.get_objects() if issubclass(type(found), keras.Variable)]
            bare = [found() for found in self._owners.values() if isinstance(found(), tf.Variable)]
            self._owners = {self.identity(v): weakref.ref(v) for v in (*bare, *resources, *wrappers)}
        return [owner(resource) for resource in resources]

    @contextlib.contextmanager
    def beside(self, variable: Variable, to_copy: bool = False, owner: int | None = None) -> Iterator[None]:
        # One that was made in the trace in progress gets its value when that ends, and so must its copy.
        with self.eagerly():
            must_wait = to_copy and not self.resource(variable).is_initialized()
        with contextlib.nullcontext() if must_wait else self.eagerly(), replicas.beside(inner(variable), owner):
            yield

    def recurring_names(self) -> AbstractContextManager[Any]:
        # TensorFlow keeps a kernel of some 100 KiB for each name that it has ever seen. The slash drops the scope.
        return tf.variable_creator_scope(lambda create, **given: create(**{**given, "name": f"{given['name']}/"}))

    def eagerly(self) -> AbstractContextManager[Any]:
        return tf.init_scope()

    def untraced(self, function: Function) -> Function:
        return tf.autograph.experimental.do_not_convert(function)

    def current_trace(self, tensors: Sequence[Tensor]) -> object | None:
        if tf.executing_eagerly():
            return None
        graph = tf.compat.v1.get_default_graph()
        while getattr(getattr(graph, "outer_graph", None), "building_function", False):
            graph = graph.outer_graph
        return graph

    def in_xla(self) -> bool:
        return not tf.executing_eagerly() and tf.__internal__.get_enclosing_xla_context() is not None

    def compile(self, step: StepFunction, variables: Sequence[Variable]) -> StepFunction:
        if not internals.may_use_xla():
            return step
        jitted = graphs.under_xla(step)
        return lambda gradients, scalars: (step if self.in_xla() else jitted)(gradients, scalars)

    def traced(self, function: Function, variables: Sequence[Variable]) -> Function:
        return tf.function(function)

    def when(self, condition: Tensor, action: Callable[[], Any], variables: Sequence[Variable]) -> None:
        def for_effect() -> None:
            action()

        tf.cond(condition, for_effect, lambda: None)

    def mend_after_failed_step(self, model: keras.Model, error: BaseException, *arguments: Any) -> None:
        """A function whose first trace has failed would do nothing from then on."""
        if isinstance(error, ValueError | TypeError | RuntimeError):
            model.train_function = None

    @contextlib.contextmanager
    def tracing_with_seed(self, seed: int | None) -> Iterator[int]:
        context = internals.FOR_SEEDS.context  # `tf.random.set_seed` would also start the eager sequence again.
        seed = context.global_seed() if seed is None else seed
        seed = secrets.randbits(31) if seed is None else int(seed)
        with mock.patch.object(context, "global_seed", lambda: seed):
            yield seed

    def is_cpu_only(self) -> bool:
        return all(device.device_type == "CPU" for device in tf.config.list_logical_devices())

    def choose(self, condition: Tensor, then: Callable[[], Tensor], otherwise: Callable[[], Tensor]) -> Tensor:
        return tf.cond(condition, then, otherwise)


def _with_shape(x: Tensor, shape: tuple[int | None, ...], name: str) -> Tensor:
    """Has the graph check, before anything is written, what is not known of the shape yet."""
    if tf.executing_eagerly() or x.shape.is_fully_defined() or not x.shape.is_compatible_with(shape):
        return x
    if x.shape.is_subtype_of(tf.TensorShape(shape)):
        return x
    return tf.ensure_shape(x, shape, name="gradient_of_" + re.sub("[^A-Za-z0-9]", "_", name))
