"""Dynamic loss scaling around a fused step."""

import itertools
from collections.abc import Sequence
from typing import Any

import keras

from keras_optx.engine.engine import Engine
from keras_optx.engine.exclusive import exclusive, uninterrupted
from keras_optx.engine.gradients import ABSENT
from keras_optx.engine.stepper import Gathered, Stepper
from keras_optx.interface import Copies, Rows, Tensor, backend
from keras_optx.state.slots import NON_FINITE
from keras_optx.step.scalars import next_update
from keras_optx.step.tallies import note_overflow, note_overflows_of

Wrapper = Any  # Our `LossScaleOptimizer`.


_SMALLEST_SCALE = 2.0**-120  # At 0, unscaling would turn every gradient into NaN.


def are_finite(gradients: Sequence[Any]) -> Tensor:
    """A vector that says for each gradient whether all of it is finite."""
    values = [g.values if isinstance(g, Rows) or hasattr(g, "dense_shape") else g for g in gradients if g is not None]
    return backend.stack([keras.ops.all(backend.functions["isfinite"](x)) for x in values])


def _note_variables(engine: Engine, gathered: Gathered) -> None:
    present = [entry for entry, kind in zip(gathered.entries, gathered.kinds, strict=True) if kind != ABSENT]
    firsts = [gradient[0] if isinstance(gradient, Copies) else gradient for gradient in gathered.gradients]
    note_overflows_of(engine.store, present, are_finite(firsts), next_update(engine.iterations, engine.micro_batches))


@exclusive
@uninterrupted()
def run_if_finite(wrapper: Wrapper, stepper: Stepper, gathered: Gathered) -> None:
    if isinstance(gathered.gradients[0], Copies):
        each = itertools.zip_longest(*gathered.gradients)  # A variable that is held once has one copy.
        finite = backend.placement.on_all_replicas(Copies(map(wrapper.check_finite, each)))
    else:
        finite = wrapper.check_finite(gathered.gradients)
    engine, scale = stepper.engine, backend.read(wrapper.dynamic_scale)
    unscale = 1 / backend.cast(scale, backend.scalar_dtype)
    touched = engine.variables_of([*gathered.entries, *engine.store.listed()])
    backend.tracing.when(finite, lambda: stepper.run(gathered, unscale), touched)
    note_overflow(engine.store, finite)
    if NON_FINITE[0] in engine.store.counters_in_use:
        backend.tracing.when(~finite, lambda: _note_variables(engine, gathered), engine.variables_of([]))

    where, steps = backend.functions["where"], backend.read(wrapper.step_counter) + 1
    grows = steps >= wrapper.dynamic_growth_steps
    halved = where(scale > _SMALLEST_SCALE, scale / 2, scale)
    backend.write(wrapper.dynamic_scale, where(finite, where(grows, scale * 2, scale), halved))
    backend.write(wrapper.step_counter, where(finite & ~grows, steps, steps * 0))
