"""PyTorch."""

import contextlib
import functools
import operator
import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, cast

import keras
import numpy as np
import torch

from keras_optx.backends import keras_internals
from keras_optx.backends.base import BITWISE, DROPPED_BITS, Backend
from keras_optx.backends.placement import Tables
from keras_optx.backends.types import Function, Rows, Tensor, Variable
from keras_optx.frameworks.torch import ddp, lookups, memory, parallel
from keras_optx.ir.program import OPERATIONS

_SHAPING = ("not_equal", "clip", "reshape", "broadcast_to", "stack", "concatenate", *BITWISE)
_MOST_LITERALS = 4096
_BATCH_NORMS = (torch.nn.BatchNorm1d, torch.nn.BatchNorm2d, torch.nn.BatchNorm3d, torch.nn.SyncBatchNorm)
_FORM = operator.attrgetter("shape", "dtype", "layout")


class TorchBackend(Backend):
    name = "torch"
    portable_name = "plain"
    scalar_dtype = "float32" if torch.backends.mps.is_available() or torch.xpu.is_available() else "float64"
    narrows_initial_values = writes_in_place = hands_over_gradients = True
    updates_rows_of_shards = False
    functions = {
        **{name: getattr(torch, name) for name in (*OPERATIONS, *_SHAPING) if hasattr(torch, name)},
        "equal": torch.eq,
        "power": torch.pow,
        "transpose": torch.permute,
        "unstack": torch.unbind,
    }

    def native_host(self) -> Any:
        from keras_optx.frameworks.torch.native import TorchHost

        return TorchHost()

    def among_processes(self, lowering: Any) -> Any:
        from keras_optx.frameworks.torch.processes import AmongProcesses

        return AmongProcesses(lowering)

    def roles_in_module(self, wrapper: keras.Layer, gives_output: bool) -> dict[Any, Any]:
        from keras_optx.frameworks.torch import modules

        return modules.roles_in(wrapper, gives_output)

    def apply(self, op: str, *inputs: Tensor) -> Tensor:
        if op == "limit":  # In one operation. A bound that is NaN limits nothing.
            bound = torch.nan_to_num(inputs[1], torch.inf, torch.inf)
            return torch.clamp(inputs[0], -bound, bound)
        return super().apply(op, *inputs)

    def cast(self, x: Tensor, dtype: str) -> Tensor:
        wanted = getattr(torch, dtype)
        return x if x.dtype is wanted else x.to(wanted)

    def full(self, shape: Sequence[int], value: float, dtype: str) -> Tensor:
        return super().full(shape, value, dtype).contiguous()

    def constant(self, value: Any, dtype: str) -> Tensor:
        if dtype == "bfloat16":  # PyTorch does not know NumPy's.
            return self.cast(self.constant(value, "float32"), dtype)
        host = torch.from_numpy(np.array(value, dtype))
        device = keras_internals.default_device()
        # An ordinary copy waits for the device. One that does not may outlive `host`, which only pinning makes safe.
        return host.pin_memory().to(device, non_blocking=True) if device.startswith("cuda") else host.to(device)

    def literal(self, value: Any, dtype: str) -> Tensor:
        array, device = np.asarray(value, dtype), keras_internals.default_device()
        place = (device, torch.cuda.current_device()) if device == "cuda" else device
        return self._literal(array.tobytes(), array.shape, dtype, place)

    @functools.lru_cache(_MOST_LITERALS)  # noqa: B019 - there is one backend.
    def _literal(self, content: bytes, shape: tuple[int, ...], dtype: str, place: object) -> Tensor:
        return self.constant(np.frombuffer(content, dtype).reshape(shape), dtype)

    def dtype_of(self, x: Tensor) -> str:
        return str(x.dtype).removeprefix("torch.")

    def bitcast(self, x: Tensor, dtype: str) -> Tensor:
        return x.view(getattr(torch, dtype))

    def is_dense(self, given: Any, dtype: str) -> bool:
        return not lookups.has_rows(given) and super().is_dense(given, dtype) and given.layout is torch.strided

    def sum(self, x: Tensor, axis: int | tuple[int, ...] | None = None) -> Tensor:
        return x if axis == () else torch.sum(x, axis)

    def max(self, x: Tensor, axis: int | None = None) -> Tensor:
        return torch.amax(x, () if axis is None else axis)

    def length(self, x: Tensor) -> Tensor:
        return torch.linalg.vector_norm(x, dim=-1)

    def sum_of_squares(self, x: Tensor, axis: int | None) -> Tensor:
        if axis is None:  # `vector_norm` adds up a large tensor less exactly.
            return self.sum_of_squares(x.reshape(-1, x.shape[-1] if x.ndim else 1), -1).sum()
        return torch.linalg.vector_norm(x, dim=-1).square() if axis == -1 else torch.sum(x * x, axis)

    def bits_dropped_in_products(self) -> int:
        """None by default, but many scripts call `torch.set_float32_matmul_precision`."""
        library = torch.backends.mkldnn if self.is_cpu_only() else torch.backends.cuda
        return DROPPED_BITS.get(library.matmul.fp32_precision, 0)

    def quadratic(self, x: Tensor, b: Any, c: Any) -> Tensor:
        beta, alpha = map(_as_one_number, (b, c))
        if beta is None or alpha is None:
            return super().quadratic(x, b, c)
        return torch.baddbmm(x, x, x, beta=beta, alpha=alpha)

    def cuda_generations(self) -> list[int]:
        count = torch.cuda.device_count() if torch.version.cuda else 0  # ROCm's cards pass for CUDA's.
        return [torch.cuda.get_device_capability(i)[0] for i in range(count)]

    def eigh(self, x: Tensor) -> tuple[Tensor, Tensor]:
        with contextlib.suppress(torch.linalg.LinAlgError):  # It is raised for the whole stack if one matrix fails.
            values, vectors = _decomposed(torch.linalg.eigh, x)
            if vectors.isfinite().all():
                return values, vectors
        values, vectors = zip(*map(_eigh_in_float64, x), strict=True)
        return torch.stack(values), torch.stack(vectors)

    def orthonormal(self, x: Tensor) -> Tensor:
        return _decomposed(torch.linalg.qr, x)[0]

    def sorted_along(self, x: Tensor, keys: Tensor, axis: int) -> Tensor:
        return torch.gather(x, axis, torch.argsort(keys, stable=True).unsqueeze(3 - axis).expand(x.shape))

    def gather(self, x: Tensor, indices: Tensor, axis: int = 0) -> Tensor:
        return torch.index_select(x, axis, indices)

    def as_pairs(self, x: Tensor) -> Tensor:
        return torch.stack([x.real, x.imag], -1)

    def as_complex(self, pairs: Tensor) -> Tensor:
        return torch.complex(*pairs.unbind(-1))

    def apart_from(self, gradients: list[Any], variables: Sequence[Variable]) -> list[Any]:
        if not all(memory.are_plain([x], x.device) for x in memory.tensors_in(gradients)):
            return memory.map_parts(torch.clone, gradients)  # There is no telling where they lie.
        return memory.Memory(keras_internals.tensors_of(variables)).copied_out(gradients)

    def sparse(self, indices: Tensor, values: Tensor, shape: Sequence[int]) -> Any:
        return torch.sparse_coo_tensor(indices[None], values, shape, check_invariants=False)

    def shows_lookups(self) -> bool:
        return not (torch.compiler.is_compiling() or keras_internals.is_model_parallel())

    def can_look_up(self, table: Variable) -> bool:
        return lookups.can_look_up(table.value)

    def look_up(self, table: Variable, indices: Tensor, is_asked_for: bool) -> Tensor:
        return lookups.look_up(table.value, indices, is_asked_for)

    def averages_densely(self, model: Any, table: Variable) -> bool:
        wrapper = getattr(model, "ddp_model", None)
        return wrapper is not None and not ddp.is_sent_by_rows(wrapper, table.value)

    @contextlib.contextmanager
    def preparing_to_train(self, model: Any, tables: Callable[[], Tables]) -> Iterator[None]:
        is_new = getattr(model, "ddp_model", None) is None
        yield
        if isinstance(wrapper := getattr(model, "ddp_model", None), torch.nn.parallel.DistributedDataParallel):
            chosen = None if model.jit_compile and not model.run_eagerly else tables()
            ddp.send_by_rows(wrapper, chosen and list(map(keras_internals.tensors_of, chosen)), is_new)

    def has_other_processes(self) -> bool:
        return parallel.count() > 1

    def process(self) -> tuple[int, int]:
        return torch.distributed.get_rank() if parallel.count() > 1 else 0, parallel.count()

    def summed_over_processes(self, values: np.ndarray) -> np.ndarray:
        torch.distributed.all_reduce(total := self.constant(values, values.dtype.name))
        return self.on_host(total)

    def random_state(self) -> Any:
        on_gpus = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []
        return [state.numpy() for state in (torch.get_rng_state(), *on_gpus)]

    def set_random_state(self, state: Any) -> None:
        on_host, *on_gpus = map(torch.from_numpy, state)
        torch.set_rng_state(on_host)
        torch.cuda.set_rng_state_all(on_gpus[: torch.cuda.device_count()])

    def named_buffers(self, model: keras.Model) -> dict[tuple[Any, str], Tensor]:
        layers = keras_internals.all_layers(model)  # PyTorch does not see those that are in a list.
        return {
            (module, name): buffer
            for module in dict.fromkeys(module for layer in layers for module in layer.modules())
            for name, buffer in module.named_buffers(recurse=False)
            if buffer.layout == torch.strided
        }

    def fill_buffer(self, buffer: Tensor, value: Tensor | np.ndarray) -> None:
        buffer.detach().copy_(value if torch.is_tensor(value) else self.constant(value, self.dtype_of(buffer)))

    def batch_norm_modules(self, layer: keras.Layer) -> list[Any]:
        modules = layer.module.modules() if isinstance(layer, keras.layers.TorchModuleWrapper) else ()
        return [module for module in modules if isinstance(module, _BATCH_NORMS) and module.track_running_stats]

    def shares(self, variable: Variable) -> int:
        if parallel.is_split(variable.value) or keras_internals.is_model_parallel():
            raise NotImplementedError(
                "On PyTorch, `shard_state=True` needs `DistributedDataParallel` or Keras's `DataParallel`. Under "
                "`ModelParallel`, and for any `DTensor`, slots are already split as their variables are."
            )
        return parallel.count()

    def holds_share(self, owner: int | None) -> bool:
        return owner is None or owner == torch.distributed.get_rank()

    def whole(self, slot: Variable, shape: tuple[int, ...], owner: int) -> Variable:
        return parallel.OwnedSlot(slot, shape, owner)

    def shards_of(self, variable: Variable) -> tuple[int, ...]:
        return parallel.shards_of(variable.value)

    unsplit = staticmethod(parallel.unsplit)

    def slot_layout(self, variable: Variable | None, shape: tuple[int, ...], is_shared_out: bool) -> dict[str, Any]:
        if variable is not None and parallel.is_split(variable.value):
            return {"layout": parallel.layout_like(variable.value, len(shape))}
        return super().slot_layout(variable, shape, is_shared_out)

    def sum_duplicates(self, gradient: Rows, row_count: int) -> Rows:
        valid = (gradient.indices >= 0) & (gradient.indices < row_count)
        rows, run = torch.unique(gradient.indices[valid], return_inverse=True)
        sums = gradient.values.new_zeros((len(rows), *gradient.values.shape[1:]))
        return Rows(rows, sums.index_put_((run,), gradient.values[valid], accumulate=True))

    def sort_rows(self, indices: Tensor) -> Tensor:
        return torch.stack(torch.sort(indices, stable=True))

    def dense(self, gradient: Rows, shape: Sequence[int]) -> Tensor:
        total = gradient.values.new_zeros(shape)
        if total.is_cpu:
            return total.index_add_(0, *gradient)
        return total.index_put_((gradient.indices,), gradient.values, accumulate=True)  # It adds in a fixed order.

    def scatter(self, x: Tensor, indices: Tensor, rows: Tensor) -> Tensor:
        return x.index_copy(0, indices, rows)

    def write_rows(self, variable: Variable, indices: Tensor, rows: Tensor) -> None:
        if keras_internals.value_in_stateless_scope(variable) is None:
            variable.value.index_copy_(0, indices, rows)
        else:
            super().write_rows(variable, indices, rows)

    def read(self, variable: Variable) -> Tensor:
        return variable.value if (held := _held(variable)) is None else held

    def add(self, variable: Variable, increment: Tensor) -> None:
        if (held := _held(variable)) is None or type(increment) not in (int, torch.Tensor):
            return super().add(variable, increment)
        held.add_(increment)

    def write(self, variable: Variable, value: Tensor) -> None:
        if parallel.is_split(value) and not keras_internals.in_any_scope():  # Keras may not have split it.
            with torch.no_grad():
                variable.value.copy_(value if parallel.is_split(variable.value) else value.full_tensor())
            return
        if (held := _held(variable)) is None or type(value) is not torch.Tensor or value.shape != held.shape:
            return super().write(variable, value)
        held.copy_(value)

    def form(self, shape: tuple[int, ...], dtype: str) -> Hashable:
        return shape, getattr(torch, dtype), torch.strided

    def forms_of(self, given: Sequence[Any]) -> list[Hashable] | None:
        return list(map(_FORM, given)) if set(map(type, given)) == {torch.Tensor} else None

    def gradient(self, given: Any, shape: tuple[int, ...], dtype: str, name: str) -> Tensor | Rows:
        if type(given) is torch.Tensor and given.layout is torch.strided and given.dtype is getattr(torch, dtype):
            return given
        if lookups.has_rows(given) and given.shape == shape:
            rows = given.rows()
            return Rows(rows.indices, self.converted(rows.values, dtype))
        given = given.value if isinstance(given, keras.Variable) else lookups.plain(given)
        if not isinstance(given, torch.Tensor):
            given = self.constant(given, "complex128" if np.iscomplexobj(given) else dtype)
        if given.is_sparse and given.sparse_dim() == 1 and tuple(given.shape) == shape:
            return Rows(given._indices()[0], self.converted(given._values(), dtype))
        return self.converted(given if given.layout is torch.strided else given.to_dense(), dtype)

    def differentiate(
        self, loss_fn: Callable[[], Tensor], variables: Sequence[Variable] | None, scale: Callable[[Tensor], Tensor]
    ) -> tuple[Tensor, Sequence[Any], Sequence[Variable]]:
        assert variables is not None
        with torch.enable_grad():
            loss = loss_fn()
            gradients = torch.autograd.grad(scale(loss).sum(), [v.value for v in variables], allow_unused=True)
        return loss.detach(), gradients, variables

    def handing_over_gradients(self, variables: Sequence[Variable], take: Callable[[int, Any], None] | None) -> Any:
        from keras_optx.frameworks.torch.handover import Handover

        return Handover(variables, take)

    def drop_gradients(self, variables: Sequence[Variable]) -> None:
        for x in keras_internals.tensors_of(variables):
            x.grad = None

    def is_cpu_only(self) -> bool:
        return not torch.accelerator.is_available()

    def untraced(self, function: Function) -> Function:
        plain = torch.no_grad()(function)

        @functools.wraps(function)
        def run(*args: Any, **kwargs: Any) -> Any:
            # Chosen on each call, because `torch.compiler.disable` takes seconds to import.
            return (torch.compiler.disable(plain) if torch.compiler.is_compiling() else plain)(*args, **kwargs)

        return cast(Function, run)


def _decomposed(decompose: Callable[[Tensor], Sequence[Tensor]], x: Tensor) -> Sequence[Tensor]:
    try:
        return decompose(x)
    except NotImplementedError:  # As on Apple's GPUs.
        return [part.to(x.device) for part in decompose(x.cpu())]


def _eigh_in_float64(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """A second attempt, on the CPU. cuSOLVER can fail on a float32 matrix of low rank."""
    with contextlib.suppress(torch.linalg.LinAlgError):
        values, vectors = torch.linalg.eigh(matrix.cpu().double())
        if vectors.isfinite().all():
            return values.to(matrix), vectors.to(matrix)
    warnings.warn(
        f"The optimizer could not decompose a matrix of {len(matrix)} x {len(matrix)}, even in float64. That variable "
        "keeps its last preconditioner, and the others are not affected.",
        stacklevel=1,
    )
    return matrix[0] * torch.nan, matrix * torch.nan


def _as_one_number(x: Any) -> float | None:
    """If all of its elements are the same, and reading them waits for no device."""
    if isinstance(x, float):
        return x
    numbers = set(x.flatten().tolist()) if type(x) is torch.Tensor and x.is_cpu else set()
    return numbers.pop() if len(numbers) == 1 else None


def _held(variable: Variable) -> Tensor:
    """In a step, the tensor that may be used directly. Keras's own accessors take longer than a small step."""
    if type(variable) is not keras.Variable or torch.is_grad_enabled() or keras_internals.in_any_scope():
        return None
    return variable._value if type(variable._value) is torch.nn.Parameter else None
