"""Whether saved state, which may come from anywhere, fits. Each check raises a `ValueError` that says how not."""

import contextlib
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from keras_optx import blocks
from keras_optx.expression import Column
from keras_optx.names import ACCUMULATOR, NOISE_STREAM, PENDING, SLOT_PREFIX, TOUCHED
from keras_optx.store import Entry

State = Mapping[str, Any]


@contextlib.contextmanager
def reporting_damage() -> Iterator[None]:
    try:
        yield
    except (LookupError, TypeError, AttributeError, RecursionError, OverflowError, json.JSONDecodeError) as error:
        raise ValueError(f"This is not a keras-optx optimizer's state, or it is damaged: {error!r}") from error


def check_version(saved: Any, known: int) -> None:
    if saved != known:
        raise ValueError(
            f"The saved optimizer state has format version {saved}, and this keras-optx reads version {known}. "
            "Upgrade keras-optx."
        )


def check_listing(saved: Sequence[State], entries: Sequence[Entry]) -> None:
    for position, (theirs, entry) in enumerate(zip(saved, entries, strict=False)):
        if (tuple(theirs["shape"]), theirs["dtype"]) != (entry.shape, entry.dtype):
            raise ValueError(
                f"Variable {position} of the saved state is '{theirs['path']}', {theirs['dtype']} of shape "
                f"{tuple(theirs['shape'])}, but the optimizer's is '{entry.name}', {entry.dtype} of shape "
                f"{entry.shape}.{_difference(saved, entries)}"
            )
    if len(saved) != len(entries):
        raise ValueError(f"The saved state does not fit.{_difference(saved, entries)}")


def _difference(saved: Sequence[State], entries: Sequence[Entry]) -> str:
    if len(saved) == len(entries):
        return ""
    theirs, ours = [variable["path"] for variable in saved], [entry.name for entry in entries]
    longer, shorter = (theirs, set(ours)) if len(theirs) > len(ours) else (ours, set(theirs))
    odd = ", ".join(f"'{path}'" for path in [path for path in longer if path not in shorter][:3])
    return (
        f" It has {len(theirs)} variables and the optimizer has {len(ours)}; only "
        f"{'the saved state' if longer is theirs else 'the optimizer'} has {odd or 'the last'}. Freeze or unfreeze "
        "the same layers as when it was saved, or leave the optimizer out (`compile=False`, `skip_mismatch=True`)."
    )


def check_count(value: Any, name: str) -> None:
    if not isinstance(value, int | np.integer) or not 0 <= value < 2**63:
        raise ValueError(f"The saved `{name}` must be a count. Received: {value!r}")


def _holds_numbers(value: Any) -> bool:
    dtype = value.dtype if isinstance(value, blocks.Blocks) else np.asarray(value).dtype
    return dtype.kind in "fiub" or dtype.name == "bfloat16"


def check_array(value: Any, shape: tuple[int, ...], name: str) -> None:
    if value is not None and (np.shape(value) != shape or not _holds_numbers(value)):
        raise ValueError(f"The saved {name} must hold numbers, in shape {shape}. Its shape is {np.shape(value)}.")


def check_variable(saved: State, entry: Entry, columns: Sequence[Column], counters: Sequence[str]) -> None:
    # State from before the first `accumulate` has no accumulators, which is to say empty ones.
    optional = {ACCUMULATOR.name, TOUCHED.name} if PENDING in counters else set()
    names = {column.name for column in columns}
    if not names - optional <= saved["slots"].keys() <= names:
        raise ValueError(
            f"The saved state has the slots {sorted(saved['slots'])} for variable '{entry.name}', "
            f"and this optimizer has {sorted(names)}."
        )
    for column in columns:
        check_array(saved["slots"].get(column.name), entry.shape_of(column), f"`{column.name}` of '{entry.name}'")
    for name in counters:
        count = saved["counts"].get(name, 0 if name in (PENDING, NOISE_STREAM) else None)
        if not (name.startswith(SLOT_PREFIX) and isinstance(count, float)):
            check_count(count, f"{name}` of `{entry.name}")
