"""The rule, the rate and the decay that each variable gets. `benchmarks/fewer_steps.py` is the evidence for them."""

import math
from collections.abc import Mapping, Sequence

from keras_optx.engine.engine import Engine
from keras_optx.interface import backend
from keras_optx.optimizers.matrices import View, view_of
from keras_optx.optimizers.orthogonal import multiplications
from keras_optx.recommendation import pretrained, rows
from keras_optx.recommendation.pretrained import Rate
from keras_optx.settings.roles import Treatment
from keras_optx.settings.selection import Selection
from keras_optx.state.entry import Entry

LEARNING_RATE = 0.04  # Muon's in large batches. It is a step's largest singular value, and so suits any width.
USUAL_BATCH = 32  # Keras's default.

_ADAM_RATE = 0.01
_WIDEST_AT_FULL_RATE = 64  # Inputs. Adam moves them all at once, so a kernel with more gets a lower rate.
_AGE_DECAY = 2.0
_UNNOTICED = 4_000_000  # Multiplications that take little time beside the fixed cost of a step.


def treatments(
    engine: Engine, entries: Sequence[Entry], selection: Selection | None, measured: Mapping[bool, Rate] | None = None
) -> list[Treatment]:
    """What to do with each entry's variable, by all that is known so far of the model and its batches.

    Args:
        selection: The argument `pretrained`.
        measured: The rates of pretrained variables, if a batch has been there to measure them.
    """
    settings, model = engine.settings, engine.link.model
    batch_size = settings["batch_size"] or engine.link.batch_size
    positions = rows.positions_in(model) if model else {}
    are_pretrained = pretrained.among(engine, selection, [entry.variable for entry in entries])
    # The learning rate that the script has given, or else its default, stands for the rates that are chosen here.
    unit = settings["pretrained_rate"] or LEARNING_RATE

    def of_pretrained(entry: Entry) -> Treatment:
        if settings["pretrained_rate"]:
            return Treatment(False, 1.0, 0.0, "It is pretrained, and has the `learning_rate` given.", is_final=True)
        rate, reason = (measured or pretrained.USUAL_RATES)[pretrained.is_factor(entry.variable)]
        return Treatment(False, rate / unit, 0.0, reason, is_final=measured is not None)

    def of_new(entry: Entry) -> Treatment:
        each = positions.get(backend.identity(entry.variable)) or rows.positions_by_shape(entry)
        is_orthogonal, rate, reason = _rule_for(
            engine, entry, each * (batch_size or USUAL_BATCH) * engine.micro_batches
        )
        decay = _AGE_DECAY if entry.role.kind == "matrix" else 0.0
        return Treatment(is_orthogonal, rate / unit, decay / unit, reason, is_final=bool(batch_size))

    return [(of_pretrained if backend.identity(e.variable) in are_pretrained else of_new)(e) for e in entries]


def _rule_for(engine: Engine, entry: Entry, own_rows: int) -> tuple[bool, float, str]:
    """Whether a new variable gets Muon's rule, its rate, and why."""
    kind, asked = entry.role.kind, engine.settings.get(entry.group, "role")
    view = None if entry.is_complex else view_of(engine.owner, entry.variable)
    rate = _ADAM_RATE * (2 if kind in ("bias", "norm") else 1)
    if view and (asked or kind == "matrix"):
        if asked or _can_afford(view, own_rows, engine.settings.get(entry.group, "ns_steps")):
            share = min(max(math.sqrt(own_rows / USUAL_BATCH), 1), 2) / 2
            why = "Its group asks for that." if asked else f"Muon's products are cheap for {own_rows:,} rows a step."
            return True, LEARNING_RATE * share, why
        why = f"Muon's products would cost more than its layer does on {own_rows:,} rows a step."
    else:
        why = "It gives the model's output." if kind == "head" else "It is no matrix that Muon suits."
    inputs = math.prod(entry.shape[axis] for axis in entry.role.inputs)
    if kind in ("matrix", "head") and inputs > _WIDEST_AT_FULL_RATE:
        return False, rate * _WIDEST_AT_FULL_RATE / inputs, f"{why} Its {inputs:,} inputs lower the rate."
    return False, rate, why


def _can_afford(view: View, own_rows: int, steps: int) -> bool:
    """Whether Muon multiplies no more than the layer's forward and backward pass do, or hardly at all."""
    return multiplications(view.rows, view.columns, steps) <= 3 * view.rows * view.columns * own_rows + _UNNOTICED
