"""JAX."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, cast

import jax
import jax.numpy as jnp
import keras
import numpy as np
from jax.experimental import multihost_utils
from jax.experimental.sparse import BCOO

from keras_optx.backends import keras_internals
from keras_optx.backends.base import BITWISE, Backend
from keras_optx.backends.placement import Tables
from keras_optx.backends.types import Function, Rows, StepFunction, Tensor, Variable
from keras_optx.frameworks.jax import internals, lookups, steps
from keras_optx.ir.program import OPERATIONS

_SHAPING = ("not_equal", "reshape", "transpose", "broadcast_to", "stack", "concatenate", "unstack", *BITWISE)


class JaxBackend(Backend):
    name = "jax"
    portable_name = "xla"
    fit_is_stateless = always_compiles = slices_slots = True
    functions = {name: getattr(jnp, name) for name in (*OPERATIONS, *_SHAPING) if hasattr(jnp, name)}

    @property
    def scalar_dtype(self) -> str:  # type: ignore[override]
        return "float64" if jax.config.jax_enable_x64 else "float32"

    def native_host(self) -> Any:
        from keras_optx.frameworks.jax.native import JaxHost

        return JaxHost()

    def cast(self, x: Tensor, dtype: str) -> Tensor:
        return jnp.asarray(x, jax.dtypes.canonicalize_dtype(dtype))

    def constant(self, value: Any, dtype: str) -> Tensor:
        return self.cast(value, dtype)

    def sum(self, x: Tensor, axis: int | tuple[int, ...] | None = None) -> Tensor:
        return jnp.sum(x, axis)

    def max(self, x: Tensor, axis: int | None = None) -> Tensor:
        return jnp.max(x, axis)

    def exact_product(self, a: Tensor, b: Tensor, transpose_a: bool = False, transpose_b: bool = False) -> Tensor:
        with jax.default_matmul_precision("highest"):
            return self.product(a, b, transpose_a, transpose_b)

    def has_bfloat16_products(self) -> bool:
        """On a CPU, XLA's are no faster than in float32."""
        return not self.is_cpu_only() and super().has_bfloat16_products()

    def cuda_generations(self) -> list[int]:
        gpus = [device for device in jax.local_devices() if "cuda" in device.client.platform_version.lower()]
        return [int(gpu.compute_capability.partition(".")[0]) for gpu in gpus]

    def eigh(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return jnp.linalg.eigh(x)

    def orthonormal(self, x: Tensor) -> Tensor:
        return jnp.linalg.qr(x).Q

    def sorted_along(self, x: Tensor, keys: Tensor, axis: int) -> Tensor:
        return jnp.take_along_axis(x, jnp.expand_dims(jnp.argsort(keys, stable=True), 3 - axis), axis)

    def gather(self, x: Tensor, indices: Tensor, axis: int = 0) -> Tensor:
        return jnp.take(x, indices, axis, mode="clip")

    def as_pairs(self, x: Tensor) -> Tensor:
        return jnp.stack([x.real, x.imag], -1)

    def as_complex(self, pairs: Tensor) -> Tensor:
        return jax.lax.complex(pairs[..., 0], pairs[..., 1])

    def sparse(self, indices: Tensor, values: Tensor, shape: Sequence[int]) -> Any:
        return BCOO((values, indices[:, None]), shape=tuple(shape))

    def can_look_up(self, table: Variable) -> bool:
        return internals.is_being_differentiated(table.value)

    def look_up(self, table: Variable, indices: Tensor, is_asked_for: bool) -> Tensor:
        return lookups.look_up(table.value, keras.ops.convert_to_tensor(indices, sparse=False))

    def sum_duplicates(self, gradient: Rows, row_count: int) -> Rows:
        indices, values = gradient
        if not len(indices):
            return gradient
        indices = jnp.where((indices >= 0) & (indices < row_count), indices, row_count)
        rows, runs = jnp.unique(indices, return_inverse=True, size=len(indices), fill_value=row_count)
        return Rows(rows, jax.ops.segment_sum(values, runs, len(indices)))

    def sort_rows(self, indices: Tensor) -> Tensor:
        positions = jnp.argsort(indices, stable=True)
        order = jnp.stack([indices[positions], positions])
        with internals.with_float64():
            return order.astype("int64")

    def dense(self, gradient: Rows, shape: Sequence[int]) -> Tensor:
        return lookups.dense(gradient, shape)

    def scatter(self, x: Tensor, indices: Tensor, rows: Tensor) -> Tensor:
        return x.at[indices].set(rows, mode="drop")

    def is_dense(self, given: Any, dtype: str) -> bool:
        return isinstance(given, jax.Array) and given.dtype == dtype and not lookups.has_rows(given)

    def gradient(self, given: Any, shape: tuple[int, ...], dtype: str, name: str) -> Tensor | Rows:
        if isinstance(given, BCOO) and (given.n_batch, given.n_sparse, given.shape) == (0, 1, shape):
            return Rows(given.indices[:, 0], self.converted(given.data, dtype))
        if lookups.has_rows(given) and given.shape == shape:
            rows = lookups.rows_of(given)
            return Rows(rows.indices, self.converted(rows.values, dtype))
        if isinstance(given, keras.Variable):
            given = given.value
        if isinstance(given, jax.Array) and given.dtype == dtype:
            return given
        given = given.todense() if hasattr(given, "todense") else given
        return self.converted(given if isinstance(given, jax.Array) else np.asarray(given), dtype)

    def differentiate(
        self, loss_fn: Callable[[], Tensor], variables: Sequence[Variable] | None, scale: Callable[[Tensor], Tensor]
    ) -> tuple[Tensor, Sequence[Any], Sequence[Variable]]:
        assert variables is not None
        assigned: dict[int, Variable] = {}  # Moving statistics and seeds.

        class Recording(keras.StatelessScope):
            def add_update(self, update: tuple[Variable, Tensor]) -> None:
                assigned[id(update[0])] = update[0]
                super().add_update(update)

        def scaled_loss(values: list[Tensor]) -> tuple[Tensor, Any]:
            with Recording(list(zip(variables, values, strict=True)), collect_losses=True):
                loss = keras.ops.convert_to_tensor(loss_fn())
                return jnp.sum(scale(loss)), (loss, [variable.value for variable in assigned.values()])

        gradients, (loss, values) = jax.grad(scaled_loss, has_aux=True)([v.value for v in variables])
        steps.assign(list(assigned.values()), values)
        return loss, list(map(self.downhill, gradients)), variables

    def downhill(self, gradient: Any) -> Any:
        """For a complex variable, JAX's gradient is the conjugate of the others'."""
        return gradient.conj() if jnp.iscomplexobj(gradient) else gradient

    def preparing_to_train(self, model: Any, tables: Callable[[], Tables]) -> AbstractContextManager[Any]:
        keras_internals.FOR_FIT_ON_JAX.require()
        return super().preparing_to_train(model, tables)

    def mend_after_failed_step(self, model: keras.Model, error: BaseException, *arguments: Any) -> None:
        keras_internals.hand_back(model, arguments[0])

    def shares(self, variable: Variable) -> int:
        distribution = keras.distribution.distribution()
        if distribution is None or distribution.device_mesh.devices.size == 1:
            return 1
        if not isinstance(distribution, keras.distribution.DataParallel):
            raise NotImplementedError(
                f"On JAX, `shard_state=True` needs Keras's `DataParallel`, and this is {type(distribution).__name__}. "
                "Under `ModelParallel`, slots are already split as their variables are."
            )
        return distribution.device_mesh.shape[0]

    def process(self) -> tuple[int, int]:
        return jax.process_index(), jax.process_count()

    def summed_over_processes(self, values: np.ndarray) -> np.ndarray:
        return np.sum(multihost_utils.process_allgather(values), 0)

    def shards_of(self, variable: Variable) -> tuple[int, ...]:
        return keras_internals.shards_by_layout(variable)

    def slot_layout(self, variable: Variable | None, shape: tuple[int, ...], is_shared_out: bool) -> dict[str, Any]:
        """JAX slices evenly or not at all, so a slot is sliced along the first axis that the replicas divide."""
        if not is_shared_out:
            return super().slot_layout(variable, shape, is_shared_out)
        mesh, axes = keras.distribution.distribution().device_mesh, [None] * len(shape)
        if even := [axis for axis, size in enumerate(shape) if size % mesh.shape[0] == 0]:
            axes[even[0]] = mesh.axis_names[0]
        return {"layout": keras.distribution.TensorLayout(axes, mesh)}

    def _to_host(self, x: Tensor) -> np.ndarray:
        is_at_hand = getattr(x, "is_fully_addressable", True) or x.is_fully_replicated
        return super()._to_host(x) if is_at_hand else multihost_utils.process_allgather(x, tiled=True)

    def eagerly(self) -> AbstractContextManager[Any]:
        return jax.ensure_compile_time_eval()

    def current_trace(self, tensors: Sequence[Tensor]) -> object | None:
        # JAX does not say when it drops a trace, so one is taken to last for ever.
        return self if steps.is_traced(tensors) else None

    def is_cpu_only(self) -> bool:
        return jax.default_backend() == "cpu"

    def choose(self, condition: Tensor, then: Callable[[], Tensor], otherwise: Callable[[], Tensor]) -> Tensor:
        return jax.lax.cond(condition, then, otherwise)

    def settled(self, x: Tensor) -> Tensor:
        return jax.lax.optimization_barrier(x)

    def compile(self, step: StepFunction, variables: Sequence[Variable]) -> StepFunction:
        return steps.jitted(steps.pure(step, variables), variables)

    def traced(self, function: Function, variables: Sequence[Variable]) -> Function:
        @jax.jit
        def with_values(values: list[Tensor], *arguments: Any) -> Any:
            with keras.StatelessScope(list(zip(variables, values, strict=True))):
                return function(*arguments)

        return cast(Function, lambda *arguments: with_values([v.value for v in variables], *arguments))

    def when(self, condition: Tensor, action: Callable[[], Any], variables: Sequence[Variable]) -> None:
        if not isinstance(condition, jax.core.Tracer):
            return super().when(condition, action, variables)
        values = [v.value for v in variables]
        steps.assign(variables, jax.lax.cond(condition, steps.pure(action, variables), lambda same: same, values))
