"""Has the optimizer of `recommended` make its choices once it has seen a batch, just before that batch trains."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

from keras_optx.engine import Engine
from keras_optx.interface import Variable, backend, keras_internals
from keras_optx.recommendation import choices, forward, pretrained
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
        rate = self._pretrained_rate(engine, selection, untrained, batch)
        chosen = {entry: entry.role.treatment for entry in entries if entry.role.treatment}
        chosen |= zip(untrained, choices.treatments(engine, untrained, selection, rate), strict=True)
        engine.take_roles({e: e.role._replace(treatment=own._replace(is_final=True)) for e, own in chosen.items()})

    def _pretrained_rate(
        self, engine: Engine, selection: Selection | None, untrained: Sequence[Entry], batch: Any
    ) -> pretrained.Rate | None:
        """Measures all the pretrained variables that are being trained, since they move the features together."""
        keys = pretrained.among(engine, selection, engine.listed_variables())
        if engine.settings["pretrained_rate"] or keys.isdisjoint(backend.identity(e.variable) for e in untrained):
            return None
        variables = [variable for variable in engine.listed_variables() if backend.identity(variable) in keys]
        return pretrained.measured_rate(self._model, variables, batch)


def _is_settled(entry: Entry | None) -> bool:
    return bool(entry and entry.role.treatment and entry.role.treatment.is_final)
