"""The rule, the rate and the decay that each variable gets. `benchmarks/fewer_steps.py` is the evidence for them."""

import math
from collections.abc import Sequence

from keras_optx.engine.engine import Engine
from keras_optx.interface import backend
from keras_optx.optimizers.matrices import View, view_of
from keras_optx.optimizers.orthogonal import multiplications
from keras_optx.recommendation import pretrained, uses
from keras_optx.recommendation.uses import Use
from keras_optx.settings.roles import Treatment
from keras_optx.settings.selection import Selection
from keras_optx.state.entry import Entry

LEARNING_RATE = 0.04  # Muon's in large batches. It is a step's largest singular value, and so suits any width.

_USUAL_BATCH = 32  # Keras's default.
_MANY_ROWS = 128  # In a step. With fewer, a gradient is so noisy that Muon's rate is lowered.
_ADAM_RATE = 0.01
_WIDEST_AT_FULL_RATE = 64  # Inputs. Adam moves them all at once, so a kernel with more gets a lower rate.
_AGE_DECAY = 2.0
_UNNOTICED = 4_000_000  # Multiplications that take little time beside the fixed cost of a step.
_MOST_WITH_FEWER_STEPS = 128  # The singular values of so narrow a matrix lie close enough together for one step less.


def treatments(
    engine: Engine, entries: Sequence[Entry], selection: Selection | None, found: pretrained.Findings
) -> list[Treatment]:
    """What to do with each entry's variable, by all that is known so far of the model and its batches.

    Args:
        selection: The argument `pretrained`.
        found: What a batch has shown of a pretrained model.
    """
    settings, known = engine.settings, uses.in_model(engine.link.model)
    batch_size, given_rate = settings["batch_size"] or engine.link.batch_size, settings["pretrained_rate"]
    examples = (batch_size or _USUAL_BATCH) * engine.micro_batches
    are_pretrained = pretrained.among(engine, selection, [entry.variable for entry in entries])

    def treatment_of(entry: Entry) -> Treatment:
        key = backend.identity(entry.variable)
        if key not in are_pretrained:
            own = _of_new(engine, entry, known.get(key) or uses.by_shape(entry), examples, found.input_sizes.get(key))
            return own._replace(is_final=bool(batch_size) and not (selection or are_pretrained))
        if given_rate:
            return Treatment(given_rate, "It is pretrained, and has the `learning_rate` given.", is_final=True)
        return Treatment(*(found.rate or pretrained.usual_rate(entry.variable)), is_final=False)

    unit = given_rate or LEARNING_RATE
    return [own._replace(rate=own.rate / unit, age_decay=own.age_decay / unit) for own in map(treatment_of, entries)]


def _of_new(engine: Engine, entry: Entry, use: Use, examples: int, input_size: float | None) -> Treatment:
    """The treatment of a variable that trains from scratch, with its rate and its decay as plain numbers."""
    kind, rows = entry.role.kind, examples * use.positions
    view = None if entry.is_complex else view_of(engine.owner, entry.variable)
    is_orthogonal, reason = _rule_for(engine, entry, view, use, rows)
    decay = _AGE_DECAY if kind == "matrix" else 0.0
    if view and is_orthogonal:
        share = math.sqrt(min(max(rows, _USUAL_BATCH), _MANY_ROWS) / _MANY_ROWS)
        return Treatment(LEARNING_RATE * share, reason, False, decay, is_orthogonal, _is_narrow(view))
    rate, inputs = _ADAM_RATE, math.prod(entry.shape[axis] for axis in entry.role.inputs)
    if kind in ("bias", "norm"):
        rate *= 2
    elif input_size:
        rate, why = pretrained.rate_for_inputs(inputs, input_size)
        reason = f"{reason} {why}"
    elif kind in ("matrix", "head") and inputs > _WIDEST_AT_FULL_RATE:
        rate, reason = rate * _WIDEST_AT_FULL_RATE / inputs, f"{reason} Its {inputs:,} inputs lower the rate."
    return Treatment(rate, reason, False, decay)


def _rule_for(engine: Engine, entry: Entry, view: View | None, use: Use, rows: int) -> tuple[bool, str]:
    """Whether a new variable gets Muon's rule, and why."""
    if engine.settings.get(entry.group, "role"):
        return view is not None, "Its group gives it that role."
    if entry.role.kind == "head":
        return False, "It gives the model's output."
    if view is None or entry.role.kind != "matrix":
        return False, "It is not a matrix that Muon suits."
    if use.is_recurrent:
        return False, "Its layer is recurrent."
    if use.reads_input and rows < _MANY_ROWS:  # Muon would bring out the noise in rare inputs.
        return False, f"It reads the model's input, in only {rows} rows a step."
    steps = engine.settings.get(entry.group, "ns_steps") - _is_narrow(view)
    of_layer = 3 * view.rows * view.columns * rows  # Forward, and backward to the inputs and to the kernel.
    if multiplications(view.rows, view.columns, steps) <= of_layer + _UNNOTICED:
        return True, f"Muon's products are cheap for {rows:,} rows a step."
    return False, f"Muon's products would cost more than its layer does on {rows:,} rows a step."


def _is_narrow(view: View) -> bool:
    return min(view.rows, view.columns) <= _MOST_WITH_FEWER_STEPS
