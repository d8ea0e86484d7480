"""Has the optimizer of `recommended` make its choices once it has seen a batch, just before that batch trains."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

from keras_optx.engine import Engine, reports
from keras_optx.interface import Variable, backend, keras_internals
from keras_optx.recommendation import choices, forward, pretrained
from keras_optx.settings import DEFAULT
from keras_optx.settings.selection import Selection
from keras_optx.state.entry import Entry
from keras_optx.state.slots import UPDATES


class Chooser:
    """Watches a model's train function for variables that are about to be trained for the first time."""

    def __init__(self, model: keras.Model, engines: Sequence[Engine]) -> None:
        self._model, self._engines = model, engines
        self._weights: list[Variable] | None = None
        self._were_trainable: list[bool] = []

    def look_again(self) -> None:
        self._weights = None

    def wants_batch(self) -> bool:
        """Whether a variable awaits its treatment. It looks only at first, and when layers have been unfrozen."""
        if self._weights is not None and self._were_trainable == [weight.trainable for weight in self._weights]:
            return False
        self._note_weights()
        trained = self._model.trainable_variables
        return not trained or not all(any(_is_settled(e.store.find(v)) for e in self._engines) for v in trained)

    def _note_weights(self) -> None:
        self._weights = self._model.weights
        self._were_trainable = [weight.trainable for weight in self._weights]

    def choose(self, batches: Sequence[Any]) -> None:
        """Takes the first batch of each replica in this process."""
        with keras_internals.strategy_scope(self._model):
            examples = sum(map(forward.examples_in, batches))
            if backend.placement.process()[1] > 1:
                examples = int(backend.placement.summed_over_processes(np.array([examples], "float32"))[0])
            for engine in self._engines:
                engine.link.batch_size = examples
            keras_internals.build_on(self._model, batches[0])
            for engine in self._engines:
                engine.follow_model()
                self._settle(engine, batches[0])
        self._note_weights()

    def _settle(self, engine: Engine, batch: Any) -> None:
        """A variable that a loop of one's own has trained keeps its treatment, since its slots belong to that."""
        entries = [entry for entry in engine.store.listed() if not _is_settled(entry)]
        counts, selection = engine.store.counts(UPDATES, entries).get(), engine.pipeline.owners[0].pretrained
        untrained = [entry for entry, count in zip(entries, counts, strict=True) if not count]
        found = self._measure(engine, selection, untrained, batch)
        chosen = {entry: entry.role.treatment for entry in entries if entry.role.treatment}
        chosen |= zip(untrained, choices.treatments(engine, untrained, selection, found), strict=True)
        engine.take_roles({e: e.role._replace(treatment=own._replace(is_final=True)) for e, own in chosen.items()})
        if untrained and engine.settings["run_epochs"] and len(untrained) < len(engine.store.listed()):
            engine.change({(DEFAULT, "run_start"): reports.updates_taken(engine)})  # An unfreezing begins a new run.

    def _measure(
        self, engine: Engine, selection: Selection | None, untrained: Sequence[Entry], batch: Any
    ) -> pretrained.Findings:
        """Measures all the pretrained variables that are being trained, since they move the features together."""
        trained = engine.listed_variables()
        keys = pretrained.among(engine, selection, trained)
        new = [entry.variable for entry in untrained if backend.identity(entry.variable) not in keys]
        needs_rate = len(new) < len(untrained) and not engine.settings["pretrained_rate"]
        if not (needs_rate or (new and (selection or keys))):
            return pretrained.NO_FINDINGS
        moved = [variable for variable in trained if needs_rate and backend.identity(variable) in keys]
        return pretrained.measured(self._model, moved, new, batch)


def _is_settled(entry: Entry | None) -> bool:
    return bool(entry and entry.role.treatment and entry.role.treatment.is_final)
