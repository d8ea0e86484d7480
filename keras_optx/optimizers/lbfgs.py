"""L-BFGS. It evaluates the loss many times for each step, and so has no rule and no part in the fused step."""

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn, Self

import keras

from keras_optx.base.optimizer import Optimizer
from keras_optx.engine.roster import as_list, checked_variables
from keras_optx.interface import Tensor, Variable, backend
from keras_optx.optimizers import objective
from keras_optx.optimizers.descent import Path
from keras_optx.optimizers.progress import Progress
from keras_optx.settings import hyperparameters
from keras_optx.settings.hyperparameters import Choice, Constant, Number, check_integer
from keras_optx.settings.selection import path_of
from keras_optx.state import blocks

_TRIALS_A_SEARCH = 25  # In `fit`, which has no limit on them all.
_PATIENCE = 5  # Steps in a row that lower neither the loss nor the gradient.

_SEARCHES_THE_LOSS = "its search needs the true gradient of one loss. Put a penalty in the loss, or freeze layers"
_REFUSED = {
    "gradient_accumulation_steps": "each trial step needs the whole loss. `fit(batch_size=)` adds that up in parts",
    "use_ema": "each of its steps is better than the last, so their average is worse",
}


class _Descent(NamedTuple):
    first_loss: float
    reason: str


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
        gradient_tolerance: If given, it stops when no element of the gradient is larger.
        change_tolerance: If given, it stops when a step changes the loss, or every weight, by less. Otherwise it goes
            on for as long as the variables' precision allows, whatever the scale of the loss.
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
        gradient_tolerance: float | None = None,
        change_tolerance: float | None = None,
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
        self.gradient_tolerance = _tolerance(gradient_tolerance, "gradient_tolerance")
        self.change_tolerance = _tolerance(change_tolerance, "change_tolerance")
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
        # Steps, each with the change in the gradient. Last, any step that lacks that yet, and the gradient before it.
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
        return backend.constant(
            self._descend(evaluate, self.max_iterations, evaluations).first_loss, self._history.dtype
        )

    def fit(
        self,
        model: keras.Model,
        x: Any,
        y: Any = None,
        sample_weight: Any = None,
        iterations: int = 100,
        batch_size: int | None = None,
        verbose: int = 1,
        callbacks: Any = None,
        validation_data: Any = None,
        validation_freq: int = 1,
    ) -> keras.callbacks.History:
        """Minimizes the loss that `model` was compiled with, until it converges or has taken `iterations` steps.

        The model runs as in `evaluate`: without dropout, and without changing the statistics of its normalization.

        Args:
            model: A built model. `model.compile(optimizer, loss)` has `model.save` keep this optimizer's history.
            x, y, sample_weight: Arrays, or nests of them.
            iterations: The most steps.
            batch_size: To save memory, the loss is added up from batches of this size. By default it is one batch,
                as it also is if the loss is neither a sum nor a mean over the examples.
            verbose: Whether to show a progress bar, and why it stopped.
            callbacks, validation_data, validation_freq: As for `model.fit`, with each step as an epoch of one batch.

        Returns:
            A `History`, with the loss, the compiled metrics and those of validation after each step. Its `stop_reason`
            says why there were no more.
        """
        if not isinstance(model, keras.Model) or not model.built or not model.compiled:
            raise ValueError("Argument `model` must be a Keras model that is built, and compiled with a loss.")
        iterations = check_integer(iterations, "iterations", 1)
        self._check_context(model.trainable_variables)
        evaluate = objective.of_model(model, (x, y, sample_weight), batch_size)
        self.build(model.trainable_variables)
        data, frequency = (x, y, sample_weight), check_integer(validation_freq, "validation_freq", 1)
        progress = Progress(model, data, batch_size, validation_data, frequency, callbacks, iterations, verbose)
        return progress.end(self._descend(evaluate, iterations, None, progress).reason)

    def _descend(
        self, evaluate: objective.Objective, iterations: int, evaluations: int | None, progress: Progress | None = None
    ) -> _Descent:
        """However it ends, the variables are at the last whole step."""
        self._check_context(self._trainable_variables)
        history, searches = backend.to_numpy(self._history), self.line_search is not None
        path = Path(evaluate, self._trainable_variables, history, searches, self.change_tolerance)
        first_loss = path.loss
        try:
            return _Descent(first_loss, self._follow(path, iterations, evaluations, progress))
        finally:
            self._write(path)

    def _follow(self, path: Path, iterations: int, evaluations: int | None, progress: Progress | None) -> str:
        """Returns why it stopped."""
        done, least_loss, least_gradient, idle = 0, path.loss, path.largest_gradient, 0
        while path.largest_gradient > (self.gradient_tolerance or 0):
            if done == iterations:
                return f"it has taken `iterations={iterations}` steps"
            if progress:
                progress.begin_step(done)
            rate = float(backend.on_host(keras.ops.convert_to_tensor(self.learning_rate)))
            budget = _TRIALS_A_SEARCH if evaluations is None else evaluations - path.evaluations
            if has_moved := path.advance(rate, budget):
                self.iterations.assign_add(1)
                idle = 0 if path.loss < least_loss or path.largest_gradient < least_gradient else idle + 1
                least_loss, least_gradient = min(least_loss, path.loss), min(least_gradient, path.largest_gradient)
                done += 1
                if progress and not progress.end_step(path.loss, lambda: self._write(path)):
                    return "a callback has stopped it"
            if path.evaluations >= (evaluations or math.inf):
                return "it has used up `max_evaluations`"
            is_stuck = not has_moved or path.has_settled or (self.line_search is not None and idle >= _PATIENCE)
            if is_stuck and not path.drop_inherited_history():
                if has_moved and path.has_settled and self.change_tolerance is not None:
                    return "a step has changed the loss or the weights by less than `change_tolerance`"
                return "no step lowers the loss any more, within the variables' precision"
        return (
            "no element of the gradient is above `gradient_tolerance`"
            if self.gradient_tolerance
            else "the gradient is 0"
        )

    def _write(self, path: Path) -> None:
        objective.write(self._trainable_variables, path.weights)
        blocks.assign(self._history, path.history())

    def _check_context(self, variables: Sequence[Variable]) -> None:
        _check_trainable(variables)
        if backend.tracing.current_trace([backend.read(v) for v in variables]) is not None:
            raise RuntimeError("LBFGS decides in Python how often to evaluate the loss, so it cannot be traced.")
        if backend.placement.replica_count() > 1 or backend.placement.has_other_processes():
            raise NotImplementedError("LBFGS cannot run on replicas: each would search along a loss of its own.")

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


def _tolerance(value: Any, name: str) -> float | None:
    return None if value is None else Constant().check(value, name)


def _check_trainable(variables: Sequence[Variable]) -> None:
    if not variables:
        raise ValueError("Argument `variables` is empty.")
    for variable in variables:
        if (dtype := backend.dtype_of(variable)) not in ("float32", "float64"):
            raise ValueError(f"Variable '{path_of(variable)}' is {dtype}, and LBFGS trains float32 and float64.")
        if variable.constraint is not None:
            raise ValueError(f"Variable '{path_of(variable)}' has a constraint, which a line search cannot follow.")
