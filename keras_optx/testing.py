"""The conformance check that our optimizers pass, for yours."""

import contextlib
import json
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import numpy as np

from keras_optx import lowering
from keras_optx.base.optimizer import Optimizer
from keras_optx.guards import SkipNonFinite
from keras_optx.interface import backend
from keras_optx.interface.sparse import SPARSE_BACKENDS
from keras_optx.settings.groups import Group

__all__ = ["check_optimizer"]

Arrays = list[np.ndarray]
_SHAPES = ((12, 3), (19,), (), (2, 3, 4))
_STEPS, _LISTED_ROWS = 8, 5


def check_optimizer(
    make: Callable[..., Optimizer],
    reference: Callable[[np.ndarray, Arrays], np.ndarray] | None = None,
    *,
    tolerance: float = 2e-5,
    lowerings: Sequence[str] | None = None,
) -> None:
    """Raises an `AssertionError` that names the first thing that an optimizer gets wrong on this backend.

    On each lowering, it must agree with the reference, and with the other lowering; treat a sparse gradient as the
    same one made dense; follow a group; stand still on a step that a guard skips; and resume bit for bit from its
    config and state.

    Args:
        make: Gives a new optimizer, and passes on any keywords: a class, or `functools.partial(cls, ...)`.
        reference: Your formula, written apart from the rule. It takes one variable's first value and its gradient
            for each step, as float64 arrays, and returns its last value. Without one, the arithmetic is not checked.
        tolerance: Relative and absolute, for float32.
        lowerings: Of `"native"` and `"portable"`. The default is both, where the backend has a native one.
    """
    trial = _TestRun(make)
    expected = (
        [reference(w, [step[i] for step in trial.gradients]) for i, w in enumerate(trial.start)] if reference else None
    )
    for mode in lowerings or (["portable"] if lowering.situation()[1] else ["native", "portable"]):
        with lowering.using(mode):
            optimizer, variables = trial.new()
            with _checking(f"On the {mode} lowering, the weights are not {'as expected' if expected else 'finite'}"):
                final = trial.run(optimizer, variables, trial.gradients)
                assert all(np.isfinite(w).all() for w in final)
                _assert_close(final, expected or final, tolerance)
            expected = expected or final
            for check in (trial.check_sparse, trial.check_group_and_guard):
                with _checking(f"On the {mode} lowering, {check.__doc__}"):
                    check(final, tolerance)
            with _checking(f"On the {mode} lowering, it does not resume from its config and state"):
                trial.check_resuming(final)


@contextlib.contextmanager
def _checking(complaint: str) -> Iterator[None]:
    try:
        yield
    except AssertionError as error:
        raise AssertionError(f"{complaint}.\n{error}") from None


def _assert_close(actual: Arrays, expected: Arrays, tolerance: float) -> None:
    for own, wanted in zip(actual, expected, strict=True):
        np.testing.assert_allclose(own, wanted, tolerance, tolerance, err_msg=f"The variable of shape {own.shape}")


class _TestRun:
    """Seeded weights and gradients. The first variable is a table, of which each step uses a few rows."""

    def __init__(self, make: Callable[..., Optimizer]) -> None:
        random = np.random.default_rng(0)

        def normal(shape: Sequence[int]) -> np.ndarray:
            return np.asarray(np.round(1024 * random.normal(size=shape)) / 1024)  # So that sums of a few are exact.

        self._make = make
        self.start = [normal(shape) for shape in _SHAPES]
        (count, width), *dense = _SHAPES
        self._rows = [(random.integers(0, count, _LISTED_ROWS), normal((_LISTED_ROWS, width))) for _ in range(_STEPS)]
        self.gradients = [[np.eye(count)[rows].T @ values, *map(normal, dense)] for rows, values in self._rows]

    def new(self, weights: Arrays | None = None) -> tuple[Optimizer, list[Any]]:
        return self._make(), _variables(weights or self.start)

    def run(self, optimizer: Optimizer, variables: Sequence[Any], steps: Sequence[Sequence[Any]]) -> Arrays:
        for step in steps:
            optimizer.apply(
                [backend.constant(g, "float32") if isinstance(g, np.ndarray) else g for g in step], variables
            )
        return [backend.to_numpy(variable) for variable in variables]

    def check_sparse(self, final: Arrays, tolerance: float) -> None:
        """a sparse gradient does not give what the dense one does"""
        optimizer, variables = self.new()
        if backend.name in SPARSE_BACKENDS and not optimizer.lazy:
            tensors = [(backend.constant(i, "int64"), backend.constant(x, "float32")) for i, x in self._rows]
            steps = [
                [backend.rows.as_gradient(*rows, _SHAPES[0]), *g[1:]]
                for rows, g in zip(tensors, self.gradients, strict=True)
            ]
            _assert_close(self.run(optimizer, variables, steps), final, tolerance)

    def check_group_and_guard(self, final: Arrays, tolerance: float) -> None:
        """a group at half the rate, or a skipped step, changes what it should not"""
        variables, spoiled = _variables(self.start), [np.full(shape, np.nan) for shape in _SHAPES]
        optimizer = self._make(groups=[Group(variables[1], lr_multiplier=0.5)], guards=[SkipNonFinite()])
        before = self.run(optimizer, variables, self.gradients)
        slower = self.run(self._make(lr_multiplier=0.5), _variables(self.start), self.gradients)
        _assert_close(before, [final[0], slower[1], *final[2:]], tolerance)
        state = optimizer.state_dict()["variables"]
        for record in state:
            record["counts"] |= {"non_finite_steps": 1, "first_non_finite_step": _STEPS + 1}
        np.testing.assert_equal(self.run(optimizer, variables, [spoiled]), before)
        np.testing.assert_equal(optimizer.state_dict()["variables"], state)

    def check_resuming(self, final: Arrays) -> None:
        optimizer, variables = self.new()
        halfway = self.run(optimizer, variables, self.gradients[:3])
        resumed = type(optimizer).from_config(json.loads(json.dumps(optimizer.get_config())))
        resumed.load_state_dict(optimizer.state_dict())
        np.testing.assert_equal(self.run(resumed, _variables(halfway), self.gradients[3:]), final)


def _variables(weights: Arrays) -> list[Any]:
    return [keras.Variable(w.astype("float32"), dtype="float32", name=f"tested_{i}") for i, w in enumerate(weights)]
