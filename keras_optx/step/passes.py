"""Turns formulas into passes over memory: first those that only measure, then the one that writes."""

import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from keras_optx.ir import expression, tracer
from keras_optx.ir.expression import Norm, Operand, Value
from keras_optx.ir.slots import SlotSpec
from keras_optx.lowering import Visit
from keras_optx.state.slots import TOUCHED
from keras_optx.step.variant import Formula, Variant

MOST_REMEMBERED = 256


class Work(NamedTuple):
    """What a phase does to the variables of one variant, whichever they are."""

    variant: Variant
    formula: Formula
    is_given_gradients: bool


class Sweep(NamedTuple):
    """One program of a pass."""

    work: Work
    traced: tracer.Traced
    visit: Visit
    mark_column: int


class Pass(NamedTuple):
    sweeps: Sequence[Sweep]
    norms: Sequence[Norm]


@functools.lru_cache(MOST_REMEMBERED)
def passes_for(works: tuple[Work, ...]) -> list[Pass]:
    return [*_passes(works, after_write=False), *_passes(works, after_write=True)]


def _passes(works: Sequence[Work], after_write: bool) -> Iterator[Pass]:
    """The passes up to the one that writes; or those that then go over all rows of a lazy table."""

    def norms_of(values: Sequence[Operand]) -> list[tuple[Value, int]]:
        return [found for found in tracer.norms_by_depth(values) if found[0].argument.after_write == after_write]

    writes = {work: work.formula.then_on_all_rows if after_write else work.formula.writes for work in works}
    wanted = {work: norms_of(work.formula.results()) for work in works}
    depths: dict[Norm, int] = {}
    for norm, depth in itertools.chain(*wanted.values()):
        depths[norm.argument] = max(depth, depths.get(norm.argument, 0))
    # A norm that nothing written depends on can be measured on the way, in the pass that writes.
    needed = [norm.argument for own in writes.values() for norm, _ in norms_of(list(own.values()))]
    last = max([0, *depths.values(), *(depths[norm] + 1 for norm in needed)])
    for depth in range(last + 1):
        sweeps = []
        for work in works:
            norms = [n for n, _ in wanted[work] if depths[n.argument] == depth and work.formula.is_measured]
            own = writes[work] if depth == last else {}
            if norms or own:
                sweeps.append(_sweep(work, own, norms, work.formula.touched_rows_only and not after_write))
        yield Pass(sweeps, [norm for norm in depths if depths[norm] == depth])


def _sweep(work: Work, writes: Mapping[SlotSpec, Operand], norms: Sequence[Value], touched_rows_only: bool) -> Sweep:
    variant, visit, mark_column = work.variant, Visit.DENSE, 0
    # The rows that were touched are those of the gradient or, once that is accumulated, those that are marked.
    touched = expression.gradient() if work.is_given_gradients else expression.stored(TOUCHED)
    is_partial = touched_rows_only and (variant.sparse or not work.is_given_gradients)
    gradient_dtype = variant.dtype if variant.half_gradient and work.is_given_gradients else ""
    traced = tracer.trace(variant.dtype, writes, norms, None, [touched] if is_partial else [], gradient_dtype)
    if variant.sparse and traced.program.reads_gradient:
        visit = Visit.LISTED if is_partial or traced.program.idle_without_gradient else Visit.PADDED
    elif is_partial:
        visit, mark_column = Visit.MARKED, traced.columns.index(TOUCHED)
    return Sweep(work, traced, visit, mark_column)
