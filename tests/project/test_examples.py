"""Every example, on a backend that it is written for."""

import re

import pytest
from forks import run_script
from helpers import ROOT


def _run(name, *arguments, **options):
    return run_script(ROOT / "examples" / name, *arguments, **options)


def _last_number(output):
    return float(re.findall(r"\d+\.\d+", output)[-1])


@pytest.mark.only("jax")
def test_digits():
    assert _last_number(_run("digits.py")) > 0.95


@pytest.mark.only("torch")
@pytest.mark.slow
def test_fine_tuning():
    head_alone, unfrozen = map(float, re.findall(r"Test accuracy.*: (.*)", _run("fine_tuning.py")))
    assert head_alone < 0.95 < unfrozen


@pytest.mark.exhaustive("jax", "tensorflow")
@pytest.mark.slow
def test_embeddings():
    first, _, *lines = _run("embeddings.py", "--ratings=12000", "--epochs=2").splitlines()
    stock, ours, lazy = map(_last_number, lines)
    assert max(stock, ours, lazy) < _last_number(first) - 0.03


@pytest.mark.only("tensorflow")
def test_guarded_training(tmp_path):
    output = _run("guarded_training.py", tmp_path / "plot.png")
    stock, guarded = re.findall("final loss (.*)", output)
    assert stock == "nan"
    assert float(guarded) < 0.1
    assert "Skipped steps: 3." in output
    assert (tmp_path / "plot.png").stat().st_size > 10_000


@pytest.mark.exhaustive
@pytest.mark.only("tensorflow")
def test_actor_critic():
    assert _last_number(_run("actor_critic.py")) > 100  # Random play lasts 22.


@pytest.mark.exhaustive
@pytest.mark.only("tensorflow")
def test_own_rule():
    output = _run("own_rule.py")
    assert "native-cpu" in output
    assert _last_number(output) > 0.85


@pytest.mark.only("tensorflow")
@pytest.mark.parametrize("name", ["all_reduce.py", "hybrid.py", "parameter_servers.py"])
@pytest.mark.slow
@pytest.mark.exhaustive
def test_distributed(name):
    assert _last_number(_run(name)) > 0.9


@pytest.mark.only("torch")
def test_diverging(tmp_path):
    first, resumed = _run("diverging.py", tmp_path / "plot.png").splitlines()
    assert _last_number(first) < 0.5 and _last_number(resumed) > 0.9
    assert (tmp_path / "plot.png").stat().st_size > 10_000
