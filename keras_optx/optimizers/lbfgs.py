"""L-BFGS. It evaluates the loss many times for each step, and so has no rule and no part in the fused step."""

import collections
import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn, Self

import keras
import numpy as np

from keras_optx.backends import Tensor, Variable, backend
from keras_optx.engine.roster import as_list, checked_variables
from keras_optx.optimizer import Optimizer
from keras_optx.optimizers import objective
from keras_optx.optimizers.line_search import Trial, strong_wolfe
from keras_optx.settings import hyperparameters
from keras_optx.settings.hyperparameters import Choice, Constant, Number, check_integer
from keras_optx.settings.selection import path_of
from keras_optx.state import blocks

_LEAST_CURVATURE = 1e-10
_TRIALS_A_SEARCH = 25  # In `fit`, which has no limit on them all.
_FINEST_MOVE = 1e-9

_SEARCHES_THE_LOSS = "its search needs the true gradient of one loss. Put a penalty in the loss, or freeze layers"
_REFUSED = {
    "gradient_accumulation_steps": "each trial step needs the whole loss. `fit(batch_size=)` adds that up in parts",
    "use_ema": "each of its steps is better than the last, so their average is worse",
}


@keras.saving.register_keras_serializable("keras_optx")
class LBFGS(keras.optimizers.Optimizer):
    """A quasi-Newton method for a smooth loss that is computed on all the data, as in fitting curves and physics.

        H = the inverse Hessian that fits the last history_size steps and the changes that they made in g
        w -= t * H @ g,  with t from a line search that starts at learning_rate

    Train with its own `minimize` or `fit`; `model.fit` cannot drive it. It holds `2 * history_size + 2` copies of the
    variables, which are float32 or float64, and works on them on the host.

    Args:
        learning_rate: A number or a schedule.
        max_iterations: For one call of `minimize`.
        max_evaluations: Of the loss in one such call; by default 1.25 times `max_iterations`.
        gradient_tolerance: It stops when no element of the gradient is larger.
        change_tolerance: It stops when a step changes the loss, or every weight, by less.
        history_size: The number of steps that it remembers.
        line_search: `"strong_wolfe"`; or `None`, for steps of `learning_rate`.

    Reference: Liu and Nocedal, 1989, "On the limited memory BFGS method for large scale optimization".
    """

    built: bool

    def __init__(
        self,
        learning_rate: Any = 1.0,
        max_iterations: int = 20,
        max_evaluations: int | None = None,
        gradient_tolerance: float = 1e-7,
        change_tolerance: float = 1e-9,
        history_size: int = 10,
        line_search: str | None = "strong_wolfe",
        name: str | None = None,
        **kwargs: Any,
    ) -> None:
        shared = inspect.signature(Optimizer.__init__).parameters
        for argument, value in kwargs.items():
            if argument not in shared:
                raise TypeError(f"LBFGS has no argument `{argument}`.")
            if value != shared[argument].default:
                raise ValueError(f"LBFGS takes no `{argument}`: {_REFUSED.get(argument, _SEARCHES_THE_LOSS)}.")
        super().__init__(Number("(0, inf)").check(learning_rate, "learning_rate"), name=name)
        self.max_iterations = check_integer(max_iterations, "max_iterations", 1)
        self.max_evaluations = None if max_evaluations is None else check_integer(max_evaluations, "max_evaluations", 1)
        self.gradient_tolerance = Constant().check(gradient_tolerance, "gradient_tolerance")
        self.change_tolerance = Constant().check(change_tolerance, "change_tolerance")
        self.history_size = check_integer(history_size, "history_size", 1, bits=14)
        self.line_search = Choice("strong_wolfe", None).check(line_search, "line_search")

    def build(self, variables: Sequence[Variable]) -> None:
        variables = checked_variables(as_list(variables, "variables"))
        if self.built:
            if list(map(backend.identity, variables)) != list(map(backend.identity, self._trainable_variables)):
                raise ValueError("This LBFGS holds the history of other `variables`. Create another one for these.")
            return
        _check_trainable(variables)
        super().build(variables)
        size, dtype = sum(math.prod(v.shape) for v in variables), max(map(backend.dtype_of, variables))
        # Steps, each with the change in the gradient. Last comes the step in progress, with the gradient before it.
        self._history = self.add_variable((self.history_size + 1, 2, size), dtype=dtype, name="history")

    def minimize(self, loss_fn: Callable[[], Tensor], variables: Sequence[Variable] | None = None) -> Tensor:
        """Takes up to `max_iterations` steps down `loss_fn()`, and returns the loss before them. It is not traceable.

        `variables` default to those that it was built with.
        """
        if not callable(loss_fn):
            raise TypeError(f"Argument `loss_fn` must be a function that returns the loss. Received: {loss_fn!r}")
        if variables is None and not self.built:
            raise ValueError("The first `minimize` needs `variables`.")
        self.build(self._trainable_variables if variables is None else variables)
        evaluations = self.max_evaluations or self.max_iterations * 5 // 4
        evaluate = objective.of_function(loss_fn, self._trainable_variables)
        return backend.constant(self._descend(evaluate, self.max_iterations, evaluations)[0], self._history.dtype)

    def fit(
        self,
        model: keras.Model,
        x: Any,
        y: Any = None,
        sample_weight: Any = None,
        iterations: int = 100,
        batch_size: int | None = None,
        verbose: int = 1,
    ) -> keras.callbacks.History:
        """Minimizes the loss that `model` was compiled with, until it converges or has taken `iterations` steps.

        The model runs as in `evaluate`: without dropout, and without changing the statistics of its normalization.

        Args:
            model: A built model. `model.compile(optimizer, loss)` has `model.save` keep this optimizer's history.
            x, y, sample_weight: Arrays, or nests of them.
            iterations: The most steps.
            batch_size: To save memory, the loss is added up from batches of this size. By default it is one batch.
            verbose: Whether to show a progress bar.

        Returns:
            A `History`, whose `history["loss"]` has the loss after each step.
        """
        if not isinstance(model, keras.Model) or not model.built or not model.compiled:
            raise ValueError("Argument `model` must be a Keras model that is built, and compiled with a loss.")
        iterations = check_integer(iterations, "iterations", 1)
        evaluate = objective.of_model(model, (x, y, sample_weight), batch_size)
        self.build(model.trainable_variables)
        bar = keras.utils.Progbar(iterations, verbose=verbose, stateful_metrics=["loss"])
        losses = self._descend(evaluate, iterations, None, lambda done, loss: bar.update(done, [("loss", loss)]))
        if len(losses) <= iterations:
            bar.update(len(losses) - 1, [("loss", losses[-1])], finalize=True)
        history = keras.callbacks.History()
        history.history, history.epoch = {"loss": losses[1:]}, list(range(len(losses) - 1))
        return history

    def _descend(
        self,
        evaluate: objective.Objective,
        iterations: int,
        evaluations: int | None,
        report: Callable[[int, float], None] = lambda done, loss: None,
    ) -> list[float]:
        """The loss at the start and after each step. However it ends, the variables are at the last whole step."""
        if backend.current_trace([backend.read(v) for v in self._trainable_variables]) is not None:
            raise RuntimeError("LBFGS decides in Python how often to evaluate the loss, so it cannot be traced.")
        if backend.replica_count() > 1 or backend.has_other_processes():
            raise NotImplementedError("LBFGS cannot run on replicas: each would search along a loss of its own.")
        path = _Path(evaluate, self._trainable_variables, backend.to_numpy(self._history))
        losses = [path.here.loss]
        try:
            while len(losses) <= iterations and np.abs(path.here.gradient).max(initial=0) > self.gradient_tolerance:
                rate = float(backend.on_host(keras.ops.convert_to_tensor(self.learning_rate)))
                budget = _TRIALS_A_SEARCH if evaluations is None else evaluations - path.evaluations
                longest_move = path.advance(rate, budget if self.line_search else None, self.change_tolerance)
                if longest_move is None:
                    break
                self.iterations.assign_add(1)
                losses.append(path.here.loss)
                report(len(losses) - 1, losses[-1])
                is_stuck = longest_move <= self.change_tolerance or abs(losses[-1] - losses[-2]) < self.change_tolerance
                if is_stuck or path.evaluations >= (evaluations or math.inf):
                    break
        finally:
            objective.write(self._trainable_variables, path.weights)
            blocks.assign(self._history, path.history())
        return losses

    def _refuse(self, *arguments: Any, **keywords: Any) -> NoReturn:
        raise TypeError(
            "LBFGS evaluates the loss many times for each step, so it cannot be given gradients, as `model.fit` does. "
            "Call `optimizer.fit(model, x, y)` or `optimizer.minimize(loss_fn, variables)`."
        )

    apply = stateless_apply = update_step = _refuse

    def get_config(self) -> dict[str, Any]:
        own = list(inspect.signature(LBFGS.__init__).parameters)[2:-1]
        return {"learning_rate": super().get_config()["learning_rate"], **{name: getattr(self, name) for name in own}}

    @classmethod
    def from_config(cls, config: Mapping[str, Any], custom_objects: Mapping[str, Any] | None = None) -> Self:
        return cls(**{name: hyperparameters.deserialize(value, custom_objects) for name, value in config.items()})


def _check_trainable(variables: Sequence[Variable]) -> None:
    if not variables:
        raise ValueError("Argument `variables` is empty.")
    for variable in variables:
        if (dtype := backend.dtype_of(variable)) not in ("float32", "float64"):
            raise ValueError(f"Variable '{path_of(variable)}' is {dtype}, and LBFGS trains float32 and float64.")
        if variable.constraint is not None:
            raise ValueError(f"Variable '{path_of(variable)}' has a constraint, which a line search cannot follow.")


class _Path:
    """Where the descent is, and what it remembers. Vectors keep the history's type, so that a resume is exact."""

    def __init__(self, evaluate: objective.Objective, variables: Sequence[Variable], history: np.ndarray) -> None:
        self._evaluate, self._variables, self._shape, self._dtype = evaluate, variables, history.shape, history.dtype
        self._pairs = collections.deque((tuple(pair) for pair in history[:-1] if pair.any()), len(history) - 1)
        self._last_move, self._last_gradient = history[-1]
        self.evaluations, self.weights = 0, objective.read(variables)
        self.here = self._measure(0.0, np.zeros_like(self.weights))
        if self.here.loss == math.inf:
            raise ValueError("The loss or its gradient is not finite at the weights that LBFGS starts from.")

    def history(self) -> np.ndarray:
        history = np.zeros(self._shape, self._dtype)
        for row, pair in zip(history, self._pairs, strict=False):
            row[:] = pair
        history[-1] = self._last_move, self._last_gradient
        return history

    def advance(self, rate: float, budget: int | None, least_slope: float) -> float | None:
        """Takes a step, with a search if it has a `budget`. Gives the largest change of a weight, if it moved."""
        gradient, is_first = self.here.gradient, not self._last_gradient.any()
        if (change := gradient - self._last_gradient) @ self._last_move > _LEAST_CURVATURE:
            self._pairs.append((self._last_move, change))
        self._last_move, self._last_gradient = np.zeros_like(gradient), gradient
        direction = self._direction(gradient)
        start = self.here._replace(step=0.0, slope=float(gradient @ direction))
        if not start.slope <= -least_slope or start.slope == 0:
            return None

        def try_step(step: float) -> Trial:
            objective.write(self._variables, self.weights + step * direction)
            return self._measure(step, direction)

        step = rate * min(1, 1 / float(np.abs(gradient).sum())) if is_first else rate
        reach = float(np.abs(direction).max())
        found = try_step(step) if budget is None else strong_wolfe(try_step, start, step, budget, _FINEST_MOVE / reach)
        if found.loss == math.inf:
            return None
        self._last_move = found.step * direction
        self.weights, self.here = self.weights + self._last_move, found
        return found.step * reach

    def _direction(self, gradient: np.ndarray) -> np.ndarray:
        """Nocedal's two loops."""
        direction, shares = -gradient, []
        for move, change in reversed(self._pairs):
            shares.append(move @ direction / (move @ change))
            direction -= shares[-1] * change
        if self._pairs:
            move, change = self._pairs[-1]
            direction *= move @ change / (change @ change)
        for (move, change), share in zip(self._pairs, reversed(shares), strict=True):
            direction += (share - change @ direction / (move @ change)) * move
        return direction

    def _measure(self, step: float, direction: np.ndarray) -> Trial:
        loss, gradient = self._evaluate()
        self.evaluations += 1
        if not (math.isfinite(loss) and np.isfinite(gradient).all()):
            return Trial(step, math.inf, math.nan, gradient)
        return Trial(step, loss, float((gradient := gradient.astype(self._dtype)) @ direction), gradient)
