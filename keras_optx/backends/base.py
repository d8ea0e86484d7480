"""What every backend provides, and the parts that they share."""

import abc
import contextlib
import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import keras
import numpy as np

from keras_optx import system
from keras_optx.backends.placement import Placement
from keras_optx.backends.types import Function, Remote, Rows, StepFunction, Tensor, Variable

BITWISE = ("bitwise_and", "bitwise_xor", "bitwise_right_shift")
DROPPED_BITS = {"tf32": 13, "bf16": 16}
_CONDITIONS = ("less", "less_equal", "equal", "isfinite")


class Backend(Placement, abc.ABC):
    name: str
    portable_name: Any  # What `optimizer.lowering` says of the portable lowering.
    scalar_dtype: str  # The widest float that the device is good for.
    functions: Mapping[str, Callable[..., Tensor]]  # By their NumPy names.

    # What the framework has, or does.
    has_sparse_lookups = False  # Whether its own autodiff gives a table's gradient as rows.
    always_compiles = False  # Whether even an eager, native step goes through XLA.
    has_strategies = False  # `tf.distribute`.
    has_stateless_apply = True
    has_uncompiled_graphs = False  # Whether a traced step can leave some of its parts out of XLA.
    finds_variables = False  # Whether `differentiate` can tell which variables a loss uses.
    fit_is_stateless = False  # Whether `fit` takes the optimizer's variables, and pairs them up by position.
    fit_keeps_its_trace = False  # Whether it would miss that layers have been frozen or unfrozen.
    hands_over_gradients = False  # Whether it calls us with each one during a backward pass.
    writes_in_place = False  # Whether a view of a variable's value goes on showing it.
    narrows_initial_values = False  # Whether Keras makes float32 of what a variable's initializer returns.

    # Its parts that are built on the layers above this one, and so are made only when those ask.

    @abc.abstractmethod
    def native_host(self) -> Any:
        """A `lowering.NativeHost`."""

    def among_processes(self, lowering: Any) -> Any:
        """The same `Lowering`, for when it `has_other_processes`."""
        raise NotImplementedError

    def roles_in_module(self, wrapper: keras.Layer, gives_output: bool) -> dict[Any, Any]:
        """The `Role` of each variable of a `TorchModuleWrapper`, by its identity."""
        raise NotImplementedError

    def checkpointing(self, engine: Any, io: Any) -> Any:
        """What `tf.train.Checkpoint` sees of an optimizer, if the framework has that."""
        return None

    # Arithmetic.

    def apply(self, op: str, *inputs: Tensor) -> Tensor:
        """One of the elementwise operations of `keras_optx.ir.program`."""
        where = self.functions["where"]
        if op == "where":
            return where(self.functions["not_equal"](inputs[0], 0), inputs[1], inputs[2])
        if op == "limit":
            x, bound = inputs
            return where(x > bound, bound, where(x < -bound, -bound, x))
        result = self.functions[op](*inputs)
        return self.cast(result, self.dtype_of(inputs[0])) if op in _CONDITIONS else result

    def constant(self, value: Any, dtype: str) -> Tensor:
        return keras.ops.convert_to_tensor(np.asarray(value, dtype), dtype)

    def literal(self, value: Any, dtype: str) -> Tensor:
        """A small constant that is only read, so that steps may share it."""
        return self.constant(value, dtype)

    def full(self, shape: Sequence[int], value: float, dtype: str) -> Tensor:
        return self.broadcast(self.constant(value, dtype), shape)

    def dtype_of(self, x: Tensor) -> str:
        return keras.backend.standardize_dtype(x.dtype)

    @abc.abstractmethod
    def cast(self, x: Tensor, dtype: str) -> Tensor: ...

    def bitcast(self, x: Tensor, dtype: str) -> Tensor:
        return x.view(dtype)

    def arange(self, count: int) -> Tensor:
        return keras.ops.arange(count, dtype="int32")

    @abc.abstractmethod
    def sum(self, x: Tensor, axis: int | tuple[int, ...] | None = None) -> Tensor: ...

    @abc.abstractmethod
    def max(self, x: Tensor, axis: int | None = None) -> Tensor: ...

    def length(self, x: Tensor) -> Tensor:
        """The 2-norm along the last axis."""
        return self.apply("sqrt", self.sum(x * x, -1))

    def sum_of_squares(self, x: Tensor, axis: int | None) -> Tensor:
        """Without storing the squares. XLA would, if the sums along two axes had the same expression for them."""
        if 1 in (outer := tuple(x.shape)[:-2]) and axis in (-1, -2):  # XLA on a CPU would take 25 times as long.
            kept = self.reshape(x, (*(size for size in outer if size != 1), *x.shape[-2:]))
            return self.reshape(total := self.sum_of_squares(kept, axis), (*outer, total.shape[-1]))
        return -self.sum(-x * x, axis) if axis == -2 else self.sum(x * x, axis)

    # Stacks of matrices.

    def product(self, a: Tensor, b: Tensor, transpose_a: bool = False, transpose_b: bool = False) -> Tensor:
        """The device's fastest product, for which it may round float32 factors to TF32 or bfloat16."""
        return (a.mT if transpose_a else a) @ (b.mT if transpose_b else b)

    def exact_product(self, a: Tensor, b: Tensor, transpose_a: bool = False, transpose_b: bool = False) -> Tensor:
        """A product that keeps the digits which the device would round away, by multiplying those separately."""
        multiply = functools.partial(self.product, transpose_a=transpose_a, transpose_b=transpose_b)
        if self.dtype_of(a) != "float32" or not (dropped := self.bits_dropped_in_products()):
            return multiply(a, b)
        kept = self.literal(-1 << dropped, "int32")
        a_high, b_high = (
            self.bitcast(self.functions["bitwise_and"](self.bitcast(x, "int32"), kept), "float32") for x in (a, b)
        )
        return multiply(a_high, b_high) + (multiply(a - a_high, b_high) + multiply(a, b - b_high))

    def bits_dropped_in_products(self) -> int:
        """How many of a float32 factor's last bits `product` ignores: a value of `DROPPED_BITS`, or 0."""
        return 0

    def quadratic(self, x: Tensor, b: Any, c: Any) -> Tensor:
        """`b * x + c * (x @ x)`. Each of the two is a Python number, or has one number for each matrix."""
        b, c = (n if isinstance(n, float) else self.cast(n, self.dtype_of(x)) for n in (b, c))
        return b * x + c * self.product(x, x)

    def has_bfloat16_products(self) -> bool:
        """Whether the device has instructions for them, and no other process's could lack those."""
        if self.process()[1] > 1:
            return False
        if not self.is_cpu_only():
            return min(self.cuda_generations(), default=0) >= 8
        return "avx512_bf16" in system.processor_features()

    @abc.abstractmethod
    def cuda_generations(self) -> list[int]:
        """The major compute capability of each of NVIDIA's GPUs."""

    @abc.abstractmethod
    def eigh(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The eigenvalues of finite, symmetric matrices, from the smallest, and their vectors as columns.

        They are NaN if it fails.
        """

    @abc.abstractmethod
    def orthonormal(self, x: Tensor) -> Tensor:
        """The Q of QR."""

    @abc.abstractmethod
    def sorted_along(self, x: Tensor, keys: Tensor, axis: int) -> Tensor:
        """Each matrix with its rows (1) or columns (2) in the order of its vector of `keys`, from the smallest."""

    # Shapes.

    def reshape(self, x: Tensor, shape: Sequence[int]) -> Tensor:
        return self.functions["reshape"](x, tuple(shape))

    def transpose(self, x: Tensor, order: Sequence[int]) -> Tensor:
        return self.functions["transpose"](x, tuple(order))

    def broadcast(self, x: Tensor, shape: Sequence[int]) -> Tensor:
        return x if tuple(x.shape) == tuple(shape) else self.functions["broadcast_to"](x, tuple(shape))

    def broadcast_like(self, x: Tensor, model: Tensor) -> Tensor:
        return self.broadcast(x, model.shape)

    def pad_last(self, x: Tensor, count: int) -> Tensor:
        """`x`, which holds integers, with that many zeros at the end of its last axis."""
        return keras.ops.pad(x, [*[(0, 0)] * (len(x.shape) - 1), (0, count)])

    def stack(self, parts: Sequence[Tensor], axis: int = 0) -> Tensor:
        return self.functions["stack"](list(parts), axis)

    def concatenate(self, parts: Sequence[Tensor], axis: int = 0) -> Tensor:
        return parts[0] if len(parts) == 1 else self.functions["concatenate"](list(parts), axis)

    def unstack(self, x: Tensor) -> Sequence[Tensor]:
        return self.functions["unstack"](x)

    def take(self, x: Tensor, indices: Sequence[int], axis: int = 0) -> Tensor:
        if list(indices) == list(range(x.shape[axis])):
            return x
        return self.gather(x, self.literal(indices, "int32"), axis)

    @abc.abstractmethod
    def gather(self, x: Tensor, indices: Tensor, axis: int = 0) -> Tensor:
        """Indices past the end read the last row."""

    @abc.abstractmethod
    def as_pairs(self, x: Tensor) -> Tensor:
        """Complex numbers as reals, along a new last axis."""

    @abc.abstractmethod
    def as_complex(self, pairs: Tensor) -> Tensor: ...

    # Sparse gradients.

    @abc.abstractmethod
    def sparse(self, indices: Tensor, values: Tensor, shape: Sequence[int]) -> Any:
        """A sparse gradient in the framework's own form."""

    def shows_lookups(self) -> bool:
        """Whether our code may run in the place of one now."""
        return True

    def can_look_up(self, table: Variable) -> bool:
        """Whether it is known that `look_up` can stand in for the framework's own lookup here."""
        return False

    def look_up(self, table: Variable, indices: Tensor, is_asked_for: bool) -> Tensor:
        """Those rows of a matrix, such that `gradient` finds the rows of its gradient, unless it has other uses."""
        raise NotImplementedError

    @abc.abstractmethod
    def sum_duplicates(self, gradient: Rows, row_count: int) -> Rows:
        """Each valid row once. Unused entries have the index `row_count`."""

    @abc.abstractmethod
    def sort_rows(self, indices: Tensor) -> Tensor:
        """For the kernels on a GPU: the sorted rows, above the position of each, in int64."""

    @abc.abstractmethod
    def dense(self, gradient: Rows, shape: Sequence[int]) -> Tensor: ...

    @abc.abstractmethod
    def scatter(self, x: Tensor, indices: Tensor, rows: Tensor) -> Tensor:
        """`x` with some rows replaced, dropping indices past the end. May reuse the memory of `x`."""

    def write_rows(self, variable: Variable, indices: Tensor, rows: Tensor) -> None:
        self.write(variable, self.scatter(self.read(variable), indices, rows))

    # Variables and gradients.

    def is_variable(self, candidate: object) -> bool:
        return isinstance(candidate, keras.Variable)

    def identity(self, variable: Variable) -> Hashable:
        return id(variable)

    def read(self, variable: Variable) -> Tensor:
        return variable.value

    def write(self, variable: Variable, value: Tensor) -> None:
        variable.assign(value)

    def add(self, variable: Variable, increment: Tensor) -> None:
        """Atomic, where steps can run at the same time."""
        self.write(variable, self.read(variable) + increment)

    def to_numpy(self, variable: Variable) -> np.ndarray:
        if isinstance(variable, Remote):
            return np.asarray(variable)
        with self.eagerly():
            return np.array(self.on_host(self.read(variable)))

    def on_host(self, x: Any) -> np.ndarray:
        return np.asarray(self._to_host(x) if keras.ops.is_tensor(x) else x)

    def _to_host(self, x: Tensor) -> np.ndarray:
        return keras.ops.convert_to_numpy(x)

    @abc.abstractmethod
    def gradient(self, given: Any, shape: tuple[int, ...], dtype: str, name: str) -> Tensor | Rows:
        """`given` as a tensor or as rows of type `dtype`. Shapes that are known now are left to the caller."""

    def form(self, shape: tuple[int, ...], dtype: str) -> Hashable:
        """What `forms_of` gives for a dense tensor that needs no conversion."""
        return shape, dtype

    def forms_of(self, given: Sequence[Any]) -> list[Hashable] | None:
        """For checking many gradients at once. `None` if they have to be looked at one by one."""
        return None

    def converted(self, x: Tensor, dtype: str) -> Tensor:
        """A cast that drops no imaginary part."""
        if self.dtype_of(x).startswith("complex") and not dtype.startswith("complex"):
            raise TypeError(f"it is {self.dtype_of(x)}, and the variable is real. Pass its real part")
        return self.cast(x, dtype)

    def is_dense(self, given: Any, dtype: str) -> bool:
        """Whether `given` is a dense tensor of that type."""
        return keras.ops.is_tensor(given) and not hasattr(given, "dense_shape") and self.dtype_of(given) == dtype

    def apart_from(self, gradients: list[Any], variables: Sequence[Variable]) -> list[Any]:
        """The gradients, in memory that writing `variables` does not change."""
        return gradients

    def shape_of(self, x: Tensor) -> tuple[int | None, ...]:
        return tuple(x.shape)

    @abc.abstractmethod
    def differentiate(
        self, loss_fn: Callable[[], Tensor], variables: Sequence[Variable] | None, scale: Callable[[Tensor], Tensor]
    ) -> tuple[Tensor, Sequence[Any], Sequence[Variable]]:
        """The loss, the gradients of the scaled loss, and the variables that they are for."""

    def handing_over_gradients(self, variables: Sequence[Variable], take: Callable[[int, Any], None] | None) -> Any:
        """A scope for one forward and backward pass, in which `take` gets each gradient that may be applied early."""
        raise NotImplementedError

    def drop_gradients(self, variables: Sequence[Variable]) -> None:
        """Frees those that a backward pass has left on the variables."""

    def downhill(self, gradient: Any) -> Any:
        """What the framework's own differentiation gave, such that subtracting it lowers the loss."""
        return gradient

    def beside(
        self, variable: Variable, to_copy: bool = False, owner: int | None = None
    ) -> AbstractContextManager[Any]:
        """A scope whose new variables live where `variable` or its `owner`'s copy does, and can start `to_copy` it."""
        return self.eagerly()

    def recurring_names(self) -> AbstractContextManager[Any]:
        """A scope in which the framework's own names for new variables leave out the optimizer's, which is unique."""
        return contextlib.nullcontext()

    # State that no Keras variable holds.

    def random_state(self) -> Any:
        """That of the framework's global generators, as arrays."""
        return None

    def set_random_state(self, state: Any) -> None:
        """Takes what `random_state` gave."""

    def tracing_with_seed(self, seed: int | None) -> AbstractContextManager[int]:
        """Functions that are traced meanwhile draw by that seed; by default the global one, or else a new one."""
        raise NotImplementedError

    def named_buffers(self, model: keras.Model) -> dict[tuple[Any, str], Tensor]:
        """The dense ones of the framework's own modules within the model, by module and name."""
        return {}

    def buffers(self, model: keras.Model) -> list[Tensor]:
        return list({id(buffer): buffer for buffer in self.named_buffers(model).values()}.values())

    def fill_buffer(self, buffer: Tensor, value: Tensor | np.ndarray) -> None:
        raise NotImplementedError

    def batch_norm_modules(self, layer: keras.Layer) -> list[Any]:
        """Those that the layer wraps, and that keep running statistics."""
        return []

    # Control.

    def eagerly(self) -> AbstractContextManager[Any]:
        """A scope that leaves any trace in progress."""
        return contextlib.nullcontext()

    def untraced(self, function: Function) -> Function:
        """Keeps source converters and autograd away from `function`."""
        return function

    def current_trace(self, tensors: Sequence[Tensor]) -> object | None:
        """Something that lives as long as the trace in progress, if there is one."""
        return None

    def settled(self, x: Tensor) -> Tensor:
        """`x`, such that how a compiler rounds what follows does not depend on how `x` was made."""
        return x

    def in_xla(self) -> bool:
        """Whether a trace in progress is for XLA."""
        return self.always_compiles

    def compile(self, step: StepFunction, variables: Sequence[Variable]) -> StepFunction:
        """`step`, which reads and writes `variables`, jitted if the backend can."""
        return step

    def traced(self, function: Function, variables: Sequence[Variable]) -> Function:
        """`function` of tensors, which only reads `variables`, as a graph if the backend has those."""
        return function

    def when(self, condition: Tensor, action: Callable[[], Any], variables: Sequence[Variable]) -> None:
        """Runs `action`, which reads and writes `variables`, if `condition` holds."""
        if condition:
            action()

    def mend_after_failed_step(self, model: keras.Model, error: BaseException, *arguments: Any) -> None:
        """Leaves the model usable after its `train_function`, which was given those arguments, has raised."""

    def is_cpu_only(self) -> bool:
        """Whether branching on a value is free, with no device to wait for."""
        return False

    def choose(self, condition: Tensor, then: Callable[[], Tensor], otherwise: Callable[[], Tensor]) -> Tensor:
        return then() if condition else otherwise()
