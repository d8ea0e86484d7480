"""The steps of L-BFGS, on one vector in the host's memory."""

import collections
import math
from collections.abc import Sequence

import numpy as np

from keras_optx.interface import Variable
from keras_optx.optimizers import objective
from keras_optx.optimizers.line_search import Trial, meets_conditions, strong_wolfe

_LEAST_COSINE = 1e-10  # Between a step and the change in the gradient.
_FINEST_MOVE = 1e-9  # Under a `tolerance`, as in PyTorch.
_SAME_GRADIENT = 1e-3  # The relative difference that another machine's rounding may make.
_ROUNDINGS = 8  # Of the loss, within which it cannot tell two points apart.


class Path:
    """Where the descent is, and what it remembers. Vectors keep the history's type, so that a resume is exact.

    Without a `tolerance`, nothing depends on the scale of the loss.
    """

    def __init__(
        self,
        evaluate: objective.Objective,
        variables: Sequence[Variable],
        history: np.ndarray,
        searches: bool,
        tolerance: float | None,
    ) -> None:
        self._evaluate, self._variables, self._shape, self._dtype = evaluate, variables, history.shape, history.dtype
        self._searches, self._tolerance, self._precision = searches, tolerance, float(np.finfo(history.dtype).eps)
        self._pairs = collections.deque((tuple(pair) for pair in history[:-1] if pair.any()), len(history) - 1)
        self._last_move, self._last_gradient = history[-1]
        self.evaluations, self.weights, self.has_settled = 0, objective.read(variables), False
        self.loss, self._gradient = self._measure()
        if self.loss == math.inf:
            raise ValueError("The loss or its gradient is not finite at the weights that LBFGS starts from.")
        change = self._gradient - self._last_gradient
        has_changed = _dot(change, change) > _SAME_GRADIENT**2 * _dot(self._gradient, self._gradient)
        self._is_another_loss = has_changed and not self._last_move.any()
        self._inherits = searches and bool(self._pairs)

    @property
    def largest_gradient(self) -> float:
        return float(np.abs(self._gradient).max(initial=0))

    def history(self) -> np.ndarray:
        if self._searches:  # The next call may have another loss, whose gradient says nothing of the last step.
            self._remember_last_move()
        history = np.zeros(self._shape, self._dtype)
        for row, pair in zip(history, self._pairs, strict=False):
            row[:] = pair
        history[-1] = self._last_move, self._last_gradient
        return history

    def drop_inherited_history(self) -> bool:
        """Returns whether there was any, from earlier calls."""
        inherits, self._inherits = self._inherits, False
        if inherits:
            self._remember_last_move()
            self._pairs.clear()
        return inherits

    def _remember_last_move(self) -> None:
        move, change = self._last_move, self._gradient - self._last_gradient
        if _dot(move, change) > _LEAST_COSINE * math.sqrt(_dot(move, move)) * math.sqrt(_dot(change, change)):
            self._pairs.append((move, change))
        self._last_move, self._last_gradient = np.zeros_like(move), self._gradient

    def advance(self, rate: float, budget: int) -> bool:
        """Takes a step, if it finds one."""
        is_first = not self._last_gradient.any()
        self._remember_last_move()
        direction = self._direction()
        if not self._pairs and (is_first or self._searches):
            length = float(np.abs(self._gradient).sum(dtype="float64"))
            direction = direction / (length if self._searches and self._tolerance is None else max(length, 1))
        start = Trial(0.0, 0.0, _dot(self._gradient, direction), (self.loss, self._gradient))
        if not start.slope < 0 or (self._pairs and start.slope > -(self._tolerance or 0)):
            return False

        def try_step(step: float) -> Trial:
            objective.write(self._variables, self.weights + step * direction)
            loss, gradient = self._measure()
            change, slope = loss - self.loss, _dot(gradient, direction) if loss < math.inf else math.nan
            by_slopes = step * (start.slope + slope) / 2
            is_blurred = max(abs(change), abs(by_slopes)) <= _ROUNDINGS * self._precision * abs(self.loss)
            return Trial(step, by_slopes if is_blurred else change, slope, (loss, gradient))

        found, is_on_trial, self._is_another_loss = try_step(rate), self._is_another_loss, False
        if is_on_trial and not meets_conditions(found, start) and self.drop_inherited_history():
            return self.advance(rate, budget - 1)
        reach = float(np.abs(direction).max())
        if self._searches:
            found = strong_wolfe(try_step, start, found, budget, _FINEST_MOVE / reach if self._tolerance else 0)
        weights = self.weights + found.step * direction
        if found.loss == math.inf or np.array_equal(weights, self.weights):
            return False
        if self._tolerance is None:
            self.has_settled = bool((np.abs(weights - self.weights) <= self._precision * np.abs(weights)).all())
        else:
            self.has_settled = found.step * reach <= self._tolerance or abs(found.loss) < self._tolerance
        self._last_move, self.weights, (self.loss, self._gradient) = found.step * direction, weights, found.point
        return True

    def _direction(self) -> np.ndarray:
        """Nocedal's two loops."""
        direction, shares = -self._gradient, []
        curvatures = [_dot(move, change) for move, change in self._pairs]
        for (move, change), curvature in zip(reversed(self._pairs), reversed(curvatures), strict=True):
            shares.append(_dot(move, direction) / curvature)
            direction -= shares[-1] * change
        if self._pairs:
            direction *= curvatures[-1] / _dot(self._pairs[-1][1], self._pairs[-1][1])
        for (move, change), curvature, share in zip(self._pairs, curvatures, reversed(shares), strict=True):
            direction += (share - _dot(change, direction) / curvature) * move
        return direction

    def _measure(self) -> tuple[float, np.ndarray]:
        loss, gradient = self._evaluate()
        self.evaluations += 1
        is_finite = math.isfinite(loss) and np.isfinite(gradient).all()
        return loss if is_finite else math.inf, gradient.astype(self._dtype)


def _dot(a: np.ndarray, b: np.ndarray) -> float:
    """The dot product. It is taken in float64, which is slower, only if the vectors' type overflows or underflows."""
    with np.errstate(all="ignore"):
        product = float(a @ b)
    return product if 1e-25 < abs(product) < math.inf else float(np.einsum("i,i", a, b, dtype="float64"))
