"""What `fit` does for the optimizer of `recommended`, with no callback for the user to add."""

import contextlib
from collections.abc import Iterator, Sequence

from keras_optx.callbacks.base import Callback, CallbackOrder, Logs
from keras_optx.engine import Engine, averaging, reports, train_function
from keras_optx.engine.training import BatchSample, Fit
from keras_optx.interface import keras_internals
from keras_optx.recommendation import statistics
from keras_optx.settings import DEFAULT, roles
from keras_optx.state.entry import Entry

_MOST_BATCHES = 16  # That renew the statistics.
_FEWEST_STEPS_APART = 4  # Between two of them, so that an epoch takes at most a tenth longer.


class RecommendedRun(Callback):
    """Tells the optimizers how long the run is, and has the model hold their average from an epoch's end to the next.

    The validation, the other callbacks and the end of `fit` so all see the same model.
    """

    turn = CallbackOrder.FIRST

    def __init__(self, engines: Sequence[Engine]) -> None:
        super().__init__()
        self._engines = engines
        self._is_planned = False

    @contextlib.contextmanager
    def around(self, fit: Fit) -> Iterator[None]:
        self._fit, self._has_other_callbacks = fit, len(fit.callbacks) > 1
        fit.showing_averages.update(self._engines)
        try:
            yield
        finally:
            fit.sample = None
            if keras_internals.attach_state(fit.model):
                with keras_internals.strategy_scope(fit.model):
                    self._end_run()

    def _end_run(self) -> None:
        """Has later training go on from the weights that `fit` ends with, which `EarlyStopping` may have restored."""
        for engine in self._engines:
            restored = [entry for entry, aside in engine.store.at_average.items() if aside.value is None]
            _start_afresh(engine, restored)

    def on_train_begin(self, logs: Logs = None) -> None:
        for engine in self._engines:
            if not (self._fit.initial_epoch and engine.settings["run_epochs"]):  # Otherwise a file's run goes on.
                _start_afresh(engine, engine.store.listed())

    def on_epoch_begin(self, epoch: int, logs: Logs = None) -> None:
        fit = self._fit
        for engine in self._engines:
            assigned = averaging.return_to_training(engine)
            averaging.restart_averages(engine, assigned)
            if not self._is_planned:  # Only now, since a callback may have resumed a run as training began.
                _plan_run(engine, fit, epoch)
        self._is_planned = True
        steps = fit.steps_per_epoch
        count = min(max(steps // _FEWEST_STEPS_APART, 1), _MOST_BATCHES) if steps else _MOST_BATCHES
        fit.sample = BatchSample(count, (steps or 0) // count // fit.model.steps_per_execution or 1, self._needs_sample)

    def _needs_sample(self) -> bool:
        """A model that is not built yet may turn out to have batch normalization."""
        model = self._fit.model
        return not model.built or bool(roles.trained_batch_norms(model))

    def _show_average(self, *args: object, **kwargs: object) -> None:
        model, sample = self._fit.model, self._fit.sample
        if sample is None:  # The average is shown already, or no epoch has begun.
            return
        self._fit.sample = None
        norms = roles.trained_batch_norms(model)
        if norms and not statistics.can_be_renewed(model):
            return
        keras_internals.attach_state(model)
        shown = [averaging.show_constrained(engine) for engine in self._engines if averaging.averaged(engine.store)]
        if norms and any(shown) and (function := train_function.installed_in(model)):
            if function.renewal is None or function.renewal.norms != norms:
                function.renewal = statistics.Renewal(model, norms)
            function.renewal.renew(sample.batches)

    on_test_begin = on_train_end = _show_average

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        if self._has_other_callbacks:
            self._show_average()


def _start_afresh(engine: Engine, stale: Sequence[Entry]) -> None:
    """Leaves the optimizer in no run, at the weights that the model has. The `stale` averages forget any others."""
    engine.store.at_average.clear()
    averaging.restart_averages(engine, stale)
    _set_run(engine, 0, 0, 0)


def _plan_run(engine: Engine, fit: Fit, epoch: int) -> None:
    settings, done = engine.settings, reports.updates_taken(engine)
    per_epoch = (fit.steps_per_epoch or 0) / engine.micro_batches
    if settings["run_epochs"]:  # The run is resumed, perhaps with more epochs.
        start, end = settings["run_start"], settings["run_end"] + (fit.epochs - settings["run_epochs"]) * per_epoch
    else:
        start = 0 if done < settings["steps"] / engine.micro_batches else done
        end = done + (fit.steps_from(epoch) or 0) / engine.micro_batches
    _set_run(engine, start, end, fit.epochs)


def _set_run(engine: Engine, start: float, end: float, epochs: int) -> None:
    """Tells the optimizer where the run lies, in updates. It ends no sooner than the argument `steps` says."""
    end = max(end, engine.settings["steps"] / engine.micro_batches)
    engine.change({(DEFAULT, "run_start"): start, (DEFAULT, "run_end"): end, (DEFAULT, "run_epochs"): epochs})
