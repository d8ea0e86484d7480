"""What editors and type checkers see of the public classes is what Python does."""

import inspect
import json
import re
import subprocess
import sys

import jedi
import pytest
from forks import run_script
from helpers import ROOT

import keras_optx as ox
from keras_optx.optimizers.shared import Shared

pytestmark = [pytest.mark.once, pytest.mark.slow]

MODULES = {"ox": ox, "ox.guards": ox.guards, "ox.schedules": ox.schedules, "ox.callbacks": ox.callbacks}
CLASSES = {
    f"{prefix}.{name}": cls
    for prefix, module in MODULES.items()
    for name in module.__all__
    if inspect.isclass(cls := getattr(module, name)) and not issubclass(cls, Exception)
}
IMPORT = "import keras_optx as ox\n"
# Each line with "wrong" is a mistake, and no other is.
PROGRAM = f"""{IMPORT}
ox.Adam(0.1, 0.9, epsilon=1e-8, lazy=True)
ox.Adam(beta1=0.9)  # wrong
ox.SGD(0.1, 0.9, True, weight_decay=0.1)
ox.SGD(0.1, 0.9, momentum=0.5)  # wrong
ox.AdamW(0.1, 0.01, beta_1=0.8)
ox.AdamW(amsgrad="yes")  # wrong
ox.Lion(cautious="yes")  # wrong
ox.Lookahead(ox.Adam(), 3)
ox.LossScaleOptimizer(ox.Adam(), initial_scale="large")  # wrong
ox.guards.ClipNorm(1.0, scope="group")
ox.guards.ClipNorm(limt=1.0)  # wrong
"""
WRONG = {number for number, line in enumerate(PROGRAM.splitlines(), 1) if "wrong" in line}


def test_the_written_signatures_are_up_to_date():
    run_script(ROOT / "tools" / "signatures.py", "--check")
    keywords = [p for p in inspect.signature(ox.Optimizer).parameters.values() if p.kind is p.KEYWORD_ONLY]
    assert Shared.__annotations__ == {p.name: p.annotation for p in keywords}


@pytest.mark.exhaustive
def test_jedi_shows_the_parameters_in_their_order():
    project, environment = jedi.Project(ROOT), jedi.InterpreterEnvironment()
    for name, cls in CLASSES.items():
        (shown,) = jedi.Script(f"{IMPORT}{name}(", project=project, environment=environment).get_signatures()
        true = [(p.name, p.kind) for p in inspect.signature(cls).parameters.values() if p.kind is not p.VAR_KEYWORD]
        own = [(p.name, p.kind) for p in shown.params]  # It goes on with what `**kwargs` may hold.
        by_position = [(name, kind) for name, kind in true if kind is not kind.KEYWORD_ONLY]
        assert own[: len(by_position)] == by_position and set(own) >= set(true), name


def _check(tmp_path, *command):
    (tmp_path / "program.py").write_text(PROGRAM)
    command = [sys.executable, "-m", *command, tmp_path / "program.py"]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout


def test_mypy_finds_the_mistakes(tmp_path):
    output = _check(tmp_path, "mypy")
    assert set(map(int, re.findall(r"program.py:(\d+): error", output))) == WRONG, output


def test_pyright_finds_the_mistakes(tmp_path):
    output = json.loads(_check(tmp_path, "pyright", "--outputjson", "--pythonpath", sys.executable))
    assert {found["range"]["start"]["line"] + 1 for found in output["generalDiagnostics"]} == WRONG, output
