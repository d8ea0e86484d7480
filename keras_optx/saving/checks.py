"""Checks of saved state, which may come from anywhere. Each raises a `ValueError` that says what is wrong."""

import itertools
import json
import math
import reprlib
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NoReturn

import numpy as np
from keras.backend import standardize_dtype

from keras_optx.interface import Variable
from keras_optx.ir.codes import SCALES
from keras_optx.ir.slots import COUNT, SlotSpec
from keras_optx.settings.hyperparameters import as_float
from keras_optx.settings.roles import KINDS
from keras_optx.settings.selection import path_of
from keras_optx.state import blocks, conversion
from keras_optx.state.entry import Entry, Needs, form_of
from keras_optx.state.slots import ACCUMULATOR, IN_TRAINING, PENDING, TOUCHED
from keras_optx.state.store import TALLIES

State = Mapping[str, Any]
FORMAT_VERSION = 1


def refuse_damage(problem: object) -> NoReturn:
    raise ValueError(f"This is not a keras-optx optimizer's state, or it is damaged: {problem}")


def read_header(text: str | bytes) -> State:
    """Reads and checks a state in JSON, which has text in the place of each array."""
    try:
        state = json.loads(text)
    except (ValueError, RecursionError) as error:
        refuse_damage(error)
    check_form(state, _name_of_an_array)
    return state


def _whole_number(value: Any) -> bool:
    return isinstance(value, int | np.integer) and int(value) >= 0


def _count(value: Any) -> bool:
    return _whole_number(value) and int(value) <= np.iinfo(standardize_dtype("int")).max


def _number(value: Any) -> bool:
    return as_float(value) is not None


def _scale(value: Any) -> bool:
    return _number(value) and 0 <= float(value) < math.inf


def _text(value: Any) -> bool:
    return isinstance(value, str)


def _number_or_none(value: Any) -> bool:
    return value is None or _number(value)


def _plain_value(value: Any) -> bool:
    """Whether `value` can be a hyperparameter. A dictionary cannot, since Keras would turn it into an object."""
    is_texts = isinstance(value, list) and all(map(_text, value))
    return is_texts or isinstance(value, bool | str) or _number_or_none(value)


def holds_numbers(array: np.ndarray | blocks.Unread) -> bool:
    return array.dtype.kind in "fiub" or array.dtype.name == "bfloat16"


def _array_of_numbers(value: Any) -> bool:
    return value is None or holds_numbers(value if isinstance(value, blocks.Unread) else np.asarray(value))


def _name_of_an_array(value: Any) -> bool:
    return value is None or _text(value) or (isinstance(value, list) and all(map(_text, value)))


def _flag(value: Any) -> bool:
    return isinstance(value, bool | np.bool_)


_TREATMENT = {
    **{"rate": _scale, "age_decay": _scale, "reason": _text},
    **dict.fromkeys(("is_final", "is_orthogonal", "has_fewer_steps"), _flag),
}


def check_version(state: Any) -> None:
    _match(state, {"format_version": _number})
    if state["format_version"] != FORMAT_VERSION:
        raise ValueError(
            f"The saved optimizer state has format version {state['format_version']}, and this keras-optx reads "
            f"version {FORMAT_VERSION}. Upgrade keras-optx."
        )


def check_form(state: Any, array: Callable[[Any], bool] = _array_of_numbers) -> None:
    """Checks all of a state that can be checked without knowing the optimizer."""
    check_version(state)
    record = {"path": _text, "shape": [_whole_number], "dtype": _text, "counts": {str: _number}, "slots": {str: array}}
    optional = {  # The oldest files have none of these.
        "frozen": [record],
        "model": _number_or_none,
        "arrivals": _count,
        "learning_rate_scale": _scale,
        "given": [(_count, _text, [_plain_value])],
    }
    form = {
        "class_name": _text,
        "iterations": _count,
        "learning_rate": _number_or_none,
        "initial_learning_rate": _plain_value,
        "groups": [_text],
        "hyperparameters": [{str: _plain_value}],
        "changed": [(_count, _text)],
        "stats": {**dict.fromkeys(TALLIES, _count), "grad_norm": _number, "last_rate": _number},
        "variables": [record],
        "extras": {str: array},
    }
    _match(state, form | {key: own for key, own in optional.items() if key in state})
    count = len(state["groups"]) + 1
    keys = [*state["changed"], *state.get("given", ())]
    if len(state["hyperparameters"]) != count or any(key[0] >= count for key in keys):
        refuse_damage("the saved hyperparameters are not those of its groups.")
    _match(state["hyperparameters"][0], dict.fromkeys(("learning_rate", "manual_accumulation"), _plain_value))
    for own in (*state["variables"], *state.get("frozen", ())):
        if own.get("position") is not None:
            _match(own["position"], _count, f"the position of '{own['path']}'")
        _match(own.get("average_checksum"), _number_or_none, f"the checksum of '{own['path']}'")
        if "role" in own:
            _check_role(own)
        if "treatment" in own:
            _match(own["treatment"], _TREATMENT, f"the treatment of '{own['path']}'")


def _check_role(record: State) -> None:
    _match(record["role"], (_text, [_count], [_count], [_count]), f"the role of '{record['path']}'")
    kind, *sides = record["role"]
    axes = sorted(itertools.chain(*sides))
    rank = len(record["shape"])  # The shape of a complex variable has one more axis, for its pairs.
    if kind not in KINDS or (axes and not (all(sides[:2]) and axes in (list(range(rank)), list(range(rank - 1))))):
        refuse_damage(f"the role of '{record['path']}' does not fit its shape.")


def check_complete(state: State) -> None:
    """The further checks of `load_state_dict`. Files skip them, so that a bad rate keeps no model from loading."""
    check_rate(state["learning_rate"])
    holders = [(f"'{r['path']}'", r["slots"]) for r in (*state["variables"], *state.get("frozen", ()))]
    for owner, arrays in [*holders, ("the optimizer's own variables", state["extras"])]:
        if missing := [name for name, array in arrays.items() if array is None]:
            raise ValueError(f"The saved `{missing[0]}` of {owner} must be an array. Received: None")


def check_rate(rate: Any) -> None:
    if rate is not None and not 0 <= float(rate) < math.inf:
        raise ValueError(f"The saved `learning_rate` must be in the range [0, inf). Received: {rate}")


def _match(value: Any, form: Any, place: str = "state") -> None:
    """Checks that `value` has the structure of `form`, whose leaves are predicates.

    In `form`, a list stands for any number of its one item, a tuple for exactly its items, and the key `str` for any
    keys.
    """
    parts: list[tuple[Any, Any]] = []
    if isinstance(form, dict):
        fits = isinstance(value, Mapping) and (all(map(_text, value)) if str in form else form.keys() <= value.keys())
        parts = [(key, form.get(key) or form[str]) for key in (value if str in form else form)] if fits else []
    elif isinstance(form, list | tuple):
        fits = isinstance(value, list | tuple) and (isinstance(form, list) or len(value) == len(form))
        parts = list(zip(range(len(value)), itertools.cycle(form))) if fits else []
    else:
        fits = form(value)
    if not fits:
        wanted = form.__name__.replace("_", " ").strip() if callable(form) else "all of its parts"
        refuse_damage(f"{place} lacks what is expected ({wanted}). Received: {reprlib.repr(value)}")
    for key, own in parts:
        _match(value[key], own, f"{place}[{key!r}]")


def has_form_of(saved: State, variable: Variable) -> bool:
    return (tuple(saved["shape"]), saved["dtype"]) == form_of(variable)


def check_listing(saved: Sequence[State], variables: Sequence[Variable]) -> None:
    for position, (theirs, variable) in enumerate(zip(saved, variables, strict=False)):
        if not has_form_of(theirs, variable):
            shape, dtype = form_of(variable)
            raise ValueError(
                f"Variable {position} of the saved state is '{theirs['path']}', {theirs['dtype']} of shape "
                f"{tuple(theirs['shape'])}, but the optimizer's is '{path_of(variable)}', {dtype} of shape "
                f"{shape}.{_difference(saved, variables)}"
            )


def refuse_listing(saved: Sequence[State], variables: Sequence[Variable]) -> NoReturn:
    check_listing(saved, variables)
    raise ValueError(f"The saved state does not fit.{_difference(saved, variables) or ' Other layers are frozen.'}")


def _difference(saved: Sequence[State], variables: Sequence[Variable]) -> str:
    if len(saved) == len(variables):
        return ""
    theirs, ours = [variable["path"] for variable in saved], list(map(path_of, variables))
    longer, shorter = (theirs, set(ours)) if len(theirs) > len(ours) else (ours, set(theirs))
    odd = ", ".join(f"'{path}'" for path in [path for path in longer if path not in shorter][:3])
    return (
        f" It has {len(theirs)} variables and the optimizer has {len(ours)}; only "
        f"{'the saved state' if longer is theirs else 'the optimizer'} has {odd or 'the last'}. Freeze or unfreeze "
        "the same layers as when it was saved."
    )


def check_array(value: Any, shape: tuple[int, ...], name: str) -> None:
    if value is not None and np.shape(value) != shape:
        raise ValueError(f"The saved {name} must have shape {shape}. Its shape is {np.shape(value)}.")


def check_variable(saved: State, entry: Entry, needs: Needs, counters: Collection[SlotSpec], is_whole: bool) -> None:
    """Checks a record against `needs`. A frozen variable's need not be whole, since settings may have changed."""
    # State from before the first `accumulate` has no accumulators, which is to say empty ones.
    optional = {ACCUMULATOR.name, TOUCHED.name} if PENDING in counters else set()
    specs = [spec for spec in needs.slots if spec.dtype != SCALES]
    names = {spec.name for spec in specs}
    forms = [conversion.saved_form(name, saved["slots"].__contains__) for name in names]
    scales = [form.scales for form in forms if form.is_coded and form.name in saved["slots"]]
    if is_whole and not names - optional <= saved["slots"].keys() - {s.name for s in (*scales, IN_TRAINING)} <= names:
        raise ValueError(
            f"The saved state has the slots {sorted(saved['slots'])} for variable '{entry.name}', "
            f"and this optimizer has {sorted(names)}."
        )
    for form in (form for form in forms if form.is_coded and saved["slots"].get(form.name) is not None):
        if saved["slots"][form.scales.name] is None:
            raise ValueError(f"The saved `{form.scales.name}` of '{entry.name}' must be an array. Received: None")
    for spec in [*specs, *scales, IN_TRAINING]:
        array, by_rows = saved["slots"].get(spec.name), entry.shape_of(spec._replace(blocks_by_rows=True))
        shape = by_rows if np.shape(array) == by_rows else entry.shape_of(spec)
        check_array(array, shape, f"`{spec.name}` of '{entry.name}'")
    for spec in counters:
        is_required = is_whole and spec in needs.counters and not spec.optional
        count = saved["counts"].get(spec.name, None if is_required else 0)
        _match(count, _count if spec.dtype == COUNT else _number, f"`{spec.name}` of '{entry.name}'")
