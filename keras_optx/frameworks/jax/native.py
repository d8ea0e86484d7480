"""Our kernels on JAX, with the portable step ready for where a custom call cannot go."""

import contextvars
import functools
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import jax
import numpy as np

from keras_optx.frameworks.jax import internals, steps
from keras_optx.interface import Tensor, Variable, backend, stateless
from keras_optx.interface.types import StepFunction
from keras_optx.lowering.job import Job, Runner, Target, values_of
from keras_optx.lowering.native import NativeHost
from keras_optx.lowering.portable import PortableLowering
from keras_optx.lowering.turns import Turn, in_order
from keras_optx.lowering.xla_native import CustomCall, XlaLowering
from keras_optx.native import host_library, verdict, xla_library
from keras_optx.native.kernels import Registry
from keras_optx.native.toolchain import NativeUnavailableError


class _ChosenWay(NamedTuple):
    is_portable: bool = False
    lowered: Mapping[int, Any] = {}  # By the id of an argument of the step: its value in the program around that.


_tracing = contextvars.ContextVar("tracing", default=_ChosenWay())  # noqa: B039 - it is never changed.


class _JaxPlace(NamedTuple):
    platform: str
    is_forced: bool


class JaxHost(NativeHost):
    always_compiles = True

    def context(self) -> tuple[str | None, None]:
        return internals.FOR_NATIVE.absence, None

    def placement(self, variables: Sequence[Variable], is_forced: bool) -> _JaxPlace | None:
        if jax.default_backend() == "cpu":
            return _JaxPlace("cpu", is_forced)
        return _JaxPlace("cuda", True) if is_forced and backend.linalg.cuda_generations() else None

    def on(self, place: _JaxPlace) -> "JaxLowering":
        return JaxLowering(place, _checked_architectures() if place.platform == "cuda" else [])


@functools.cache
def _load() -> Registry:
    exports = xla_library.load(jax.ffi.include_dir())
    for platform, handler in (("cpu", exports.optx_pass_on_cpu), ("CUDA", exports.optx_pass_on_cuda)):
        jax.ffi.register_ffi_target(xla_library.TARGET, jax.ffi.pycapsule(handler), platform=platform)
    return host_library.registry()


def _checked_architectures() -> list[int]:
    gpus = jax.local_devices()
    architectures = sorted({int(gpu.compute_capability.replace(".", "")) for gpu in gpus})
    verdict.require_on_gpu("jax", "gpu:0", gpus[0].local_hardware_id, architectures[0], [gpus[0].device_kind])
    return architectures


class JaxLowering(XlaLowering):
    def __init__(self, place: _JaxPlace, architectures: Sequence[int]) -> None:
        super().__init__(_load(), architectures)
        self.place = place
        self.native_name = self.name
        self._portable = PortableLowering()

    def with_float64(self) -> AbstractContextManager[Any]:
        return internals.with_float64()

    def emit(self, call: CustomCall) -> Sequence[Tensor]:
        results = [jax.ShapeDtypeStruct(call.norms_shape, "float64"), *(call.operands[i] for i in call.aliased)]
        aliases = {operand: result for result, operand in enumerate(call.aliased, 1)}
        attributes = {name: np.int32(x) if isinstance(x, int) else x for name, x in call.attributes.items()}
        return jax.ffi.ffi_call(xla_library.TARGET, results, input_output_aliases=aliases)(*call.operands, **attributes)

    def lower_portably(self, job: Job) -> Runner:
        return self._portable.lower(job)

    def lower(self, job: Job) -> Runner:
        portable, native = self.lower_portably(job), super().lower(job)
        return lambda gradients, scalars: (portable if _tracing.get().is_portable else native)(gradients, scalars)

    def checked(self, gradients: Sequence[Any], targets: Sequence[Target]) -> AbstractContextManager[list[Any]]:
        return (self._portable.checked if _tracing.get().is_portable else super().checked)(gradients, targets)

    def turns(self, parts: Sequence[range], gradients: Sequence[Any], variables: Sequence[Variable]) -> list[Turn]:
        is_portable, lowered = _tracing.get()
        if is_portable:
            return self._portable.turns(parts, gradients, variables)
        given = list(map(backend.read, variables)), list(map(values_of, gradients))
        if not all(id(x) in lowered for tensors in given for x in tensors):
            return []
        weights, gradients = ([lowered[id(x)] for x in tensors] for tensors in given)
        return in_order(parts, weights, gradients, internals.inputs_of)

    def compile(self, step: StepFunction, variables: Sequence[Variable]) -> StepFunction:
        pure = stateless.pure(step, variables)

        def bound(step_of: Callable[[], Any], *arguments: Any) -> list[Tensor]:
            leaves, structure = jax.tree.flatten(arguments)
            return list(internals.choose_late(_StepInTwoWays(self, step_of, structure, len(variables)), *leaves))

        # JAX keeps the trace of our own `jit` for as long as the step lives, so that trace must not hold the step.
        def optimizer_step(*arguments: Any) -> list[Tensor]:
            return bound(weakref.ref(pure), *arguments)

        return steps.jitted(optimizer_step, variables, in_a_trace=functools.partial(bound, lambda: pure))


class _StepInTwoWays:
    def __init__(self, lowering: JaxLowering, step_of: Callable[[], Any], structure: Any, result_count: int) -> None:
        self._lowering = lowering
        self._step_of = step_of
        self._structure = structure
        self.result_count = result_count
        self.platform = lowering.place.platform

    def __repr__(self) -> str:
        return f"<a step of {self.result_count} variables>"

    def __call__(self, obstacle: str | None, lowered: Sequence[Any] = ()) -> Callable[..., Sequence[Tensor]]:
        def optimizer_step(*leaves: Tensor) -> Sequence[Tensor]:
            token = _tracing.set(_ChosenWay(obstacle is not None, dict(zip(map(id, leaves), lowered, strict=False))))
            try:
                return self._step_of()(*jax.tree.unflatten(self._structure, leaves))
            finally:
                _tracing.reset(token)

        if obstacle and self._lowering.place.is_forced:
            raise NativeUnavailableError(f"The mode `native` asks for our own kernels, but {obstacle}.")
        self._lowering.name = backend.portable_name if obstacle else self._lowering.native_name
        return optimizer_step
