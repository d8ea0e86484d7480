"""Everything that this package knows about JAX's less public parts, in one place."""

import functools
import inspect
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

import jax

from keras_optx.interface.private import PrivateParts
from keras_optx.interface.types import Tensor

_OF_PRIMITIVES = {
    "Primitive": "jax.extend.core:Primitive",
    "register_lowering": "jax.interpreters.mlir:register_lowering",
    "lower_fun": "jax.interpreters.mlir:lower_fun",
    "jvps": "jax.interpreters.ad:primitive_jvps",
    "instantiate_zeros": "jax.interpreters.ad:instantiate_zeros",
    "abstract_mesh": "jax._src.mesh:get_abstract_mesh",
}
FOR_ROWS = PrivateParts(
    "sparse gradients",
    "jax._src.core:Tracer._trace",
    "jax._src.core:trace_ctx.trace",
    trace_ctx="jax._src.core:trace_ctx",
    JVPTracer="jax.interpreters.ad:JVPTracer",
    LinearizeTracer="jax._src.interpreters.ad:LinearizeTracer",
    Zero="jax.interpreters.ad:Zero",
    transposes="jax.interpreters.ad:primitive_transposes",
    batchers="jax.interpreters.batching:primitive_batchers",
    **_OF_PRIMITIVES,
)
FOR_NATIVE = PrivateParts(
    "its native step",
    enable_x64="jax._src.config:enable_x64",
    batchers="jax.interpreters.batching:fancy_primitive_batchers",
    **_OF_PRIMITIVES,
)


def is_being_differentiated(x: Any) -> bool:
    """Whether the innermost transformation is the one that differentiates `x`, with no mesh to be summed over."""
    if FOR_ROWS.absence or not isinstance(x, FOR_ROWS.JVPTracer | FOR_ROWS.LinearizeTracer):
        return False
    is_local = all(kind is jax.sharding.AxisType.Auto for kind in FOR_ROWS.abstract_mesh().axis_types or ())
    return x._trace is FOR_ROWS.trace_ctx.trace and is_local


def with_transpose(name: str, linear: Callable[..., Any], transposed: Callable[..., Any]) -> Callable[..., Any]:
    """`linear(x, constant)`, whose transpose is `transposed(*cotangents, type of x, constant)`, with `None` for zeros.

    Any other transformation leaves `linear` itself in its place.
    """

    def transpose(cotangents: Sequence[Any], x: Any, constant: Tensor) -> tuple[Any, None]:
        result = transposed(*(None if type(c) is FOR_ROWS.Zero else c for c in cotangents), x.aval, constant)
        return FOR_ROWS.Zero(x.aval) if result is None else result, None

    def differentiate(primals: Sequence[Tensor], tangents: Sequence[Any]) -> Any:
        return linear(*primals), linear(FOR_ROWS.instantiate_zeros(tangents[0]), primals[1])

    def batch(arguments: Sequence[Tensor], axes: Sequence[int | None]) -> Any:
        results = jax.vmap(linear, tuple(axes))(*arguments)
        return results, [0] * len(results)

    primitive = FOR_ROWS.Primitive(name)
    primitive.multiple_results = True
    primitive.def_impl(linear)
    primitive.def_abstract_eval(lambda *types: jax.make_jaxpr(linear)(*types).out_avals)
    FOR_ROWS.register_lowering(primitive, FOR_ROWS.lower_fun(linear, multiple_results=True))
    FOR_ROWS.transposes[primitive], FOR_ROWS.jvps[primitive] = transpose, differentiate
    FOR_ROWS.batchers[primitive] = batch
    return lambda x, constant: tuple(primitive.bind(x, constant))


def with_float64() -> AbstractContextManager[Any]:
    return FOR_NATIVE.enable_x64(True)


class TwoWays(Protocol):
    """A function that can be traced in two ways. It returns new values for its first `result_count` arguments.

    It has to be callable, or JAX's caches would keep it, and with it the optimizer's state, for good.
    """

    result_count: int
    platform: str  # Where the native way runs.

    def __call__(self, obstacle: str | None, lowered: Sequence[Any] = ()) -> Callable[..., Sequence[Tensor]]:
        """The native way or, given what rules that out, the portable one. `lowered` are its arguments, in MLIR."""


def choose_late(choice: TwoWays, *arguments: Tensor) -> Sequence[Tensor]:
    """Leaves the choice until it is known how the step is transformed and compiled."""
    if not FOR_NATIVE.abstract_mesh().empty:
        return choice("the step runs on a mesh of devices")(*arguments)
    return _step().bind(*arguments, choice=choice)


def _lower(context: Any, *arguments: Any, choice: TwoWays) -> Any:
    module, obstacle = context.module_context, None
    if module.lowering_parameters.for_export:
        obstacle = "the step is being exported"
    elif getattr(module.axis_context, "num_devices", None) != 1:
        obstacle = "the step spans several devices"
    elif list(module.platforms) != [choice.platform]:
        obstacle = f"the step is being compiled for {', '.join(module.platforms)}"
    return FOR_NATIVE.lower_fun(choice(obstacle, arguments), multiple_results=True)(context, *arguments)


def inputs_of(value: Any) -> Sequence[Any] | None:
    """The operands that a value in MLIR is computed from, or `None` for an argument."""
    operands = getattr(value.owner, "operands", None)
    return None if operands is None else list(operands)


def _differentiate(primals: Sequence[Tensor], tangents: Sequence[Any], choice: TwoWays) -> Any:
    step = choice("the step is being differentiated")
    return jax.jvp(step, tuple(primals), tuple(map(FOR_NATIVE.instantiate_zeros, tangents)))


def _batch(_: Any, arguments: Sequence[Tensor], axes: Sequence[int | None], choice: TwoWays) -> Any:
    if all(axis is None for axis in axes):
        return _step().bind(*arguments, choice=choice), [None] * choice.result_count
    return jax.vmap(choice("the step is under `vmap`"), tuple(axes))(*arguments), [0] * choice.result_count


@functools.cache
def _step() -> Any:
    step = FOR_NATIVE.Primitive("keras_optx_step")
    step.multiple_results = True
    step.def_impl(lambda *arguments, choice: choice("`jit` is disabled")(*arguments))
    step.def_abstract_eval(lambda *types, choice: [kind.strip_weak_type() for kind in types[: choice.result_count]])
    # Since JAX 0.7, one that can be cached is lowered apart from the program around it.
    in_place = {"cacheable": False} if "cacheable" in inspect.signature(FOR_NATIVE.register_lowering).parameters else {}
    FOR_NATIVE.register_lowering(step, _lower, **in_place)
    FOR_NATIVE.jvps[step], FOR_NATIVE.batchers[step] = _differentiate, _batch
    return step
