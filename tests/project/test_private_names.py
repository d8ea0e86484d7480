"""Every private name of another library's that the package uses is listed, and each listed name still exists."""

import ast
import importlib
import re
import tomllib
from pathlib import Path

import pytest
from helpers import BACKEND, KERAS_VERSION, ROOT

_LISTS = tomllib.loads((Path(__file__).parent / "private_names.toml").read_text())
LISTED = {owner: set(names.split()) for owner, names in _LISTS.items()}
PRIVATE = re.compile(r"(?<!\w)_[A-Za-z]\w*")
OF_NAMED_TUPLES = {"_asdict", "_fields", "_make", "_replace"}


def _foreign_names(nodes):
    """Private names that are reached on another object, or in a string, or that the package never defines or calls."""
    defined = {node.name for node in nodes if isinstance(node, ast.FunctionDef | ast.ClassDef)}
    called = {node.id for node in nodes if isinstance(node, ast.Name)}
    attributes = [node for node in nodes if isinstance(node, ast.Attribute)]
    own = [node for node in attributes if isinstance(node.value, ast.Name) and node.value.id in ("self", "cls")]
    assigned = {node.attr for node in own if isinstance(node.ctx, ast.Store)} | called
    read = {node.attr for node in attributes if isinstance(node.ctx, ast.Load)}
    in_f_strings = {part for node in nodes if isinstance(node, ast.JoinedStr) for part in node.values}
    strings = [node for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)]
    paths = [
        s.value for s in strings if re.fullmatch(r"[\w.:]+", s.value) and (s not in in_f_strings or ":" in s.value)
    ]
    names = [
        *(node.attr for node in set(attributes) - set(own)),
        *({node.attr for node in own} - defined - assigned),
        *({node.attr for node in own} - read),  # Only a base class reads these.
        *(defined - called - {node.attr for node in attributes}),  # Overrides.
        *(node.arg for node in nodes if isinstance(node, ast.keyword) and node.arg),
        *paths,
    ]
    classes = {node.name for node in nodes if isinstance(node, ast.ClassDef)}
    return {name for text in names for name in PRIVATE.findall(text)} - classes - OF_NAMED_TUPLES


def used():
    trees = (ast.parse(path.read_text()) for path in (ROOT / "keras_optx").rglob("*.py"))
    return _foreign_names([node for tree in trees for node in ast.walk(tree)])


@pytest.mark.once
def test_the_list_has_all_that_the_package_uses_and_no_more():
    assert used() == set().union(*LISTED.values())


@pytest.mark.once
@pytest.mark.parametrize(
    "code",
    ["model._secret", "getattr(model, '_secret')", "class A:\n def _secret(self): ...", "f('keras:Model._secret')"],
)
def test_the_search_finds(code):
    assert _foreign_names(list(ast.walk(ast.parse(code)))) == {"_secret"}


@pytest.mark.skipif(KERAS_VERSION < (3, 16), reason="The list is of the newest versions.")
@pytest.mark.parametrize("library", ["keras", BACKEND])
def test_the_source_of_the_library_still_has_its_names(library):
    missing = set(LISTED.get(library, ()))
    for path in Path(importlib.import_module(library).__file__).parent.rglob("*.py"):
        source = path.read_text(errors="replace")
        missing -= {name for name in missing if name in source and re.search(rf"\b{name}(\b|(?<=_))", source)}
        if not missing:
            break
    assert not missing
