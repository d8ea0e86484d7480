"""Writes out the constructors that classes make from their declarations, so that editors and type checkers see them.

`./dev signatures` runs it. With `--check` it changes nothing, and fails if any is out of date.
"""

import inspect
import re
import sys
import textwrap
from pathlib import Path

import keras_optx as ox
from keras_optx.optimizers.shared import Shared
from keras_optx.settings import hyperparameters as kinds

START = "    if TYPE_CHECKING:  # Written by `./dev signatures`.\n"
TYPES = {
    kinds.Flag: "bool",
    kinds.Period: "int | None",
    kinds.Integer: "int",
    kinds.Count: "int",
    kinds.Constant: "float",
    kinds.LossScale: "float | None",
}


def classes() -> list[type]:
    public = [getattr(module, name) for module in (ox.optimizers, ox.guards) for name in module.__all__]
    return [cls for cls in public if hasattr(cls.__init__, "__signature__")]


def parameter_text(cls: type, parameter: inspect.Parameter) -> str:
    setting = kinds.declared_settings(cls).get(parameter.name)
    if isinstance(setting, kinds.Choice):
        kind = "str | None" if None in setting.choices else "str"
    else:
        kind = {"name": "str | None", "optimizer": "Optimizer"}.get(parameter.name) or TYPES.get(type(setting), "Any")
    default = "" if parameter.default is parameter.empty else f" = {parameter.default!r}".replace("'", '"')
    return f"{parameter.name}: {kind}{default}"


def takes_shared_keywords(cls: type) -> bool:
    """Whether the class has all the keywords of `Shared`, with the defaults that `Optimizer` gives them."""
    own, shared = (inspect.signature(c).parameters for c in (cls, ox.Optimizer))
    return all(name in own and own[name].default == shared[name].default for name in Shared.__annotations__)


def block(cls: type) -> str:
    parts, is_short = ["self"], takes_shared_keywords(cls)
    for parameter in inspect.signature(cls).parameters.values():
        if is_short and parameter.name in Shared.__annotations__:
            continue
        if parameter.kind is parameter.KEYWORD_ONLY and "*" not in parts:
            parts.append("*")
        if parameter.kind is not parameter.VAR_KEYWORD:
            parts.append(parameter_text(cls, parameter))
        elif issubclass(cls, ox.Wrapper):  # Elsewhere they only carry a subclass's arguments.
            parts.append("**kwargs: Any")
    parts += ["**shared: Unpack[Shared]"] * is_short
    body = "super().__init__(**shared)" if is_short else "..."  # Jedi does not know `Unpack`, but follows this call.
    unbreakable = " ".join(part.replace(" ", "\0") + "," for part in parts)
    lines = textwrap.fill(unbreakable, 120, initial_indent=" " * 12, subsequent_indent=" " * 12, break_on_hyphens=False)
    lines = lines.replace("\0", " ")
    return f"{START}        # fmt: off\n        def __init__(\n{lines}\n        ) -> None: {body}\n"


def with_signature(source: str, cls: type) -> str:
    """`source`, with the class's block at the end of its body."""
    body = re.search(rf"^class {cls.__name__}\(.*\n(\n*    .*\n)+", source, re.MULTILINE)
    assert body
    return f"{source[: body.start()]}{body[0].partition(START)[0].rstrip()}\n\n{block(cls)}{source[body.end() :]}"


def main() -> None:
    for cls in classes():
        path = Path(inspect.getfile(cls))
        if (written := with_signature(source := path.read_text(), cls)) != source:
            if "--check" in sys.argv:
                sys.exit(f"The signature of {cls.__name__} is out of date. Run `./dev signatures`.")
            path.write_text(written)


if __name__ == "__main__":
    main()
