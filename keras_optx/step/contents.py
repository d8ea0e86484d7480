"""Tells from a formula what each slot holds, so that any rule can have narrow slots without a word about them."""

import enum
from collections.abc import Collection, Iterable, Iterator

from keras_optx.ir import tracer
from keras_optx.ir.expression import Operand, Value, as_value, is_stored
from keras_optx.ir.matrices import OnMatrices
from keras_optx.ir.slots import WEIGHT, Holds, SlotSpec
from keras_optx.step.variant import Formula


class _Parity(enum.Flag):
    """Whether a value keeps or flips its sign when gradients and weights flip theirs. Zero does both."""

    NEITHER = 0
    STAYS = enum.auto()
    FLIPS = enum.auto()


def of_slots(formula: Formula) -> dict[str, Holds]:
    """What each slot holds, by name: a size if it ignores signs and is divided by, or a square if its root is taken."""
    news = {slot: _unless_held(as_value(new)) for slot, new in (formula.writes | formula.then_on_all_rows).items()}
    news.pop(WEIGHT, None)
    signless: set[SlotSpec] = set()
    while more := {slot for slot in news.keys() - signless if _Parity.STAYS in _parity(news[slot], {*signless, slot})}:
        signless |= more
    found = dict.fromkeys(news, Holds.SIGNED)
    for kind, operation, position in ((Holds.SIZE, ("divide",), 1), (Holds.SQUARE, ("sqrt", "power"), 0)):
        for value in (value for value in tracer.walk(formula.results()) if value.op in operation):
            slots, is_difference = _sources(value.inputs[position], news)
            if is_difference and len(slots) > 1 and slots & signless:  # As for a variance, where digits cancel.
                found |= dict.fromkeys(slots, Holds.EXACT)
            found |= {slot: kind for slot in slots & signless if found[slot] != Holds.EXACT}
    found |= {slot: Holds.SUM for slot in found if _only_adds(slot, news[slot])}
    # Whitening a matrix of low rank would raise the noise of its rounding to the size of the rest.
    for value in (value for value in tracer.walk(formula.results()) if isinstance(value.argument, OnMatrices)):
        found |= dict.fromkeys(_sources(value, news)[0], Holds.EXACT)
    return {slot.name: kind for slot, kind in found.items()}


def is_squared(g: Value, results: Iterable[Operand]) -> bool:
    """Whether they multiply or divide what comes from `g` by more of that, so that a finite `g` could overflow."""
    from_g = {id(g)}
    for value in tracer.walk(results):
        own = [id(source) in from_g for source in value.inputs]
        if (value.op in ("multiply", "divide") and all(own)) or (value.op == "power" and own[0]):
            return True
        if any(own[1:] if value.op == "where" else own):
            from_g.add(id(value))
    return False


def _unless_held(new: Value) -> Value:
    """A slot's new value, without the conditions under which the slot stays as it is."""
    while new.op == "where" and new.inputs[1].op == "column" and tracer.is_uniform(new.inputs[0]):
        new = new.inputs[2]
    return new


def _only_adds(slot: SlotSpec, new: Value) -> bool:
    if new.op not in ("add", "subtract"):
        return False
    terms = new.inputs if is_stored(new.inputs[0], slot) else new.inputs[::-1]
    return is_stored(terms[0], slot) and not any(is_stored(part, slot) for part in _elementwise(terms[1], ()))


def _elementwise(root: Value, ends: Collection[int]) -> Iterator[Value]:
    """What `root` is made of, down to norms and to the values with those ids."""
    pending, seen = [root], set()
    while pending:
        if id(value := pending.pop()) not in seen:
            seen.add(id(value))
            yield value
            pending += value.inputs if value.op != "norm" and id(value) not in ends else ()


def _sources(root: Value, news: dict[SlotSpec, Value]) -> tuple[set[SlotSpec], bool]:
    """The slots that `root` is computed from, as they were or as they become, and whether elements are subtracted."""
    by_id = {id(new): slot for slot, new in news.items()}
    parts = list(_elementwise(root, by_id))
    slots = {by_id.get(id(part), part.argument) for part in parts if id(part) in by_id or part.op == "column"}
    subtracts = any(part.op == "subtract" and id(part) not in by_id and not tracer.is_uniform(part) for part in parts)
    return slots & news.keys(), subtracts


def _parity(root: Value, signless: Collection[SlotSpec]) -> _Parity:
    known: dict[int, _Parity] = {}
    for value in tracer.walk([root]):
        known[id(value)] = _parity_of(value, [known[id(source)] for source in value.inputs], signless)
    return known[id(root)]


def _parity_of(value: Value, inputs: list[_Parity], signless: Collection[SlotSpec]) -> _Parity:
    stays, flips, op = _Parity.STAYS, _Parity.FLIPS, value.op
    if op == "constant" and value.argument == 0:
        return stays | flips
    if op in ("gradient", "column"):
        return stays if value.argument in signless else flips
    if op in ("abs", "norm") or (op == "multiply" and value.inputs[0] is value.inputs[1]):
        return stays
    if op in ("multiply", "divide") and all(inputs):
        return stays if inputs[0] & inputs[1] else flips
    if op in ("add", "subtract"):
        return inputs[0] & inputs[1]
    if op in ("where", "limit") and stays in inputs[0 if op == "where" else 1]:
        return inputs[1] & inputs[2] if op == "where" else inputs[0]
    if op in ("negative", "log", "log1p", "function") and not tracer.is_uniform(value):  # It may be below 0.
        return inputs[0] & flips if op == "negative" else _Parity.NEITHER
    return stays if all(stays in source for source in inputs) else _Parity.NEITHER
