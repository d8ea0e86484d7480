"""Short seeded runs of fuzz.py, and what longer ones have found."""

import fuzz
import pytest

pytestmark = pytest.mark.only("torch")  # The readers are the same on every backend, and this is the quickest.


def test_programs():
    assert 100 < fuzz.programs(seed=0, count=3000, most_run=8) < 1500


def test_state():
    assert 30 < fuzz.state(seed=0, count=200) < 170
