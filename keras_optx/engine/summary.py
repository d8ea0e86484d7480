"""`optimizer.summary()`."""

import collections
import io
import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import rich.console
import rich.markup
import rich.table

from keras_optx.engine import reports
from keras_optx.engine.engine import Engine
from keras_optx.engine.stepper import Stepper
from keras_optx.interface import backend
from keras_optx.ir.codes import SCALES
from keras_optx.settings import DEFAULT, hyperparameters
from keras_optx.settings.groups import DEFAULT_NAME
from keras_optx.settings.roles import KINDS
from keras_optx.state.entry import Entry

_PATHS_SHOWN = 4
_WIDTH = 80


def print_summary(
    stepper: Stepper, defaults: Mapping[str, Any], line_length: int | None, print_fn: Callable[[str], Any] | None
) -> None:
    engine, width = stepper.engine, line_length or _WIDTH
    optimizer, entries = engine.owner, engine.store.listed()
    table = rich.table.Table("", rich.table.Column(overflow="fold"), show_header=False, width=width)
    for group, name in enumerate([DEFAULT_NAME, *engine.groups.names()]):
        own = [entry for entry in entries if entry.group == group]
        paths = [_wrapped(entry.name, width - 22) for entry in own[:_PATHS_SHOWN]]
        if len(own) > _PATHS_SHOWN:
            paths.append(f"and {len(own) - _PATHS_SHOWN} more")
        kinds = collections.Counter(entry.role.kind for entry in own)
        cells = {
            "Group": name,
            "Variables": "\n".join(paths) or ("none" if optimizer.built else "(unbuilt)"),
            "Roles": ", ".join(f"{kinds[kind]} {kind}" for kind in KINDS if kind in kinds),
            "Param #": f"{sum(math.prod(entry.shape) for entry in own):,}",
            "Hyperparameters": ", ".join(_hyperparameters(engine, group, defaults)),
            "State": "\n".join([_readable(sum(map(_state_bytes, own))), *_slots(own)]),
        }
        for label, text in cells.items():
            table.add_row(label, rich.markup.escape(text), end_section=label == "State")
    lines = [f"Total state: {_readable(sum(map(_state_bytes, entries)))}"]
    if any(entry.is_shared_out for entry in entries):
        lines.append(f"Shared out: at most {_readable(_largest_share(entries))} on one replica")
    tables, sparse = [table, *_rules(engine, entries, width)], [e for e in entries if e.has_been_sparse]
    for entry in sparse:
        lines.append(_wrapped(f"Sparse gradient: {entry.name}", width))
        lines[-1] += " (lazy)" if engine.settings.get(entry.group, "lazy") else ""
    lines += [f"Guards: {', '.join(map(repr, engine.guards))}"] if engine.guards else []
    lines.append(f"Lowering: {stepper.last_lowering.name if stepper.last_lowering else '(no step yet)'}")
    lines += [f"The step runs {stepper.last_order}."] if stepper.last_order else []
    _show(f'Optimizer: "{optimizer.name}" ({type(optimizer).__name__})', tables, lines, width, print_fn)


def _rules(engine: Engine, entries: Sequence[Entry], width: int) -> list[rich.table.Table]:
    room = max(width * 9 // 20, 1)
    path = rich.table.Column("Variable", overflow="fold", width=room)
    table = rich.table.Table(path, rich.table.Column("Role", width=9), "Rule and state", width=width, show_lines=True)
    for entry in entries:
        if rule := engine.owner.describe_rule(entry.variable):
            variable, state = f"{_wrapped(entry.name, room)}\n{entry.shape}", _readable(_state_bytes(entry))
            table.add_row(*map(rich.markup.escape, (variable, entry.role.kind, f"{rule}\n{state}")))
    return [table] if table.rows else []


def _wrapped(path: str, width: int) -> str:
    """Breaks a path into lines, after a slash or, where a name is too long for that, an underscore."""
    lines = [""]
    for name in re.split("(?<=/)", path):
        for part in re.split("(?<=_)", name) if len(name) > width else [name]:
            if lines[-1] and len(lines[-1] + part) > width:
                lines.append("")
            lines[-1] += part
    return "\n".join(lines)


def _hyperparameters(engine: Engine, group: int, defaults: Mapping[str, Any]) -> list[str]:
    """A group's overrides; for the optimizer, its rule's numbers and whatever else is not at its default."""
    values = engine.settings.groups[group]
    if group == DEFAULT:
        values = engine.settings.own_values() | {"learning_rate": reports.current_rate(engine)}
        values = {
            name: value
            for name, value in values.items()
            if name not in defaults or hyperparameters.is_dynamic(value) or value != defaults[name]
        }
    return [f"{name}={_brief(value)}" for name, value in values.items()] or ["as default"]


def _brief(value: Any) -> str:
    if hyperparameters.is_dynamic(value):
        return getattr(value, "__name__", type(value).__name__)
    return f"{value:.4g}" if isinstance(value, float) else str(value)


def _state_bytes(entry: Entry) -> int:
    return sum(spec.bytes_for(entry.shape, entry.dtype) for spec in entry.needs.slots)


def _slots(entries: Sequence[Entry]) -> list[str]:
    """What each slot takes in each of its types, scales included."""
    sizes: collections.Counter[tuple[str, str]] = collections.Counter()
    for entry in entries:
        for spec in (spec for spec in entry.needs.slots if spec.dtype != SCALES):
            kind = "8bit" if spec.is_coded else spec.dtype_for(entry.dtype)
            sizes[spec.name, kind] += sum(part.bytes_for(entry.shape, entry.dtype) for part in spec.parts)
    return [f"{name}, {kind}: {_readable(size)}" for (name, kind), size in sizes.items()]


def _largest_share(entries: Sequence[Entry]) -> int:
    by_owner: collections.Counter[int | None] = collections.Counter()
    for entry in entries:
        for spec in entry.needs.slots:
            slices = math.prod(backend.placement.shards_of(entry.slots[spec]))
            by_owner[entry.owner] += spec.bytes_for(entry.shape, entry.dtype) // slices
    return by_owner.pop(None, 0) + max(by_owner.values(), default=0)


def _readable(size: float) -> str:
    for unit in ("B", "KB", "MB"):
        if size < 1024:
            return f"{size:.2f} {unit}"
        size /= 1024
    return f"{size:.2f} GB"


def _show(title: str, tables: Any, lines: list[str], width: int, print_fn: Callable[[str], Any] | None) -> None:
    captured = io.StringIO() if print_fn else None
    console = rich.console.Console(file=captured, width=width, highlight=False)
    console.print(title, markup=False, style="bold")
    console.print(*tables)
    console.print("\n".join(lines), markup=False)
    if print_fn and captured:
        print_fn(captured.getvalue())
