"""Short seeded runs of fuzz.py, and what longer ones have found."""

import fuzz
import pytest


@pytest.mark.once
@pytest.mark.slow
def test_programs():
    assert 100 < fuzz.programs(seed=0, count=3000, most_run=8) < 1500


@pytest.mark.once
@pytest.mark.slow
def test_state():
    assert 30 < fuzz.state(seed=0, count=200) < 170


@pytest.mark.once
def test_stock_state():
    assert 3 < fuzz.stock(seed=0, count=60) < 50


@pytest.mark.only("jax")
def test_calls():
    assert 3 < fuzz.calls(seed=0, count=40) < 30


@pytest.mark.once
@pytest.mark.parametrize(
    "damage",
    [
        lambda state: state.pop("initial_learning_rate"),
        lambda state: state.update(learning_rate=""),
        lambda state: state.update(iterations=2**63 - 1),
        lambda state: state["stats"].update(last_rate=10**400),
        lambda state: state["variables"][1].pop("slots"),
        lambda state: state["hyperparameters"][1].update(beta_1={"class_name": "CosineDecay", "config": {}}),
    ],
)
@pytest.mark.parametrize("is_built", [False, True])
def test_damage_that_is_easily_seen_too_late(damage, is_built):
    saved = fuzz.Saved()
    damage(saved.state)
    assert not saved.try_loading(lambda optimizer: optimizer.load_state_dict(saved.state), is_built)
