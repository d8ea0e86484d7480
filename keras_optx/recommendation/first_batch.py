"""Has the optimizer of `recommended` make its choices once it has seen a batch, just before that batch trains."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

from keras_optx.engine import Engine
from keras_optx.interface import backend, keras_internals
from keras_optx.recommendation import choices, statistics
from keras_optx.state.entry import Entry
from keras_optx.state.slots import UPDATES


class Chooser:
    """Watches a model's train function for variables that are about to be trained for the first time."""

    def __init__(self, model: keras.Model, engines: Sequence[Engine]) -> None:
        self._model, self._engines = model, engines

    def wants_batch(self) -> bool:
        return any(not engine.link.batch_size or _open_to_choice(engine) for engine in self._engines)

    def choose(self, batches: Sequence[Any]) -> None:
        """Takes the first batch of each replica in this process."""
        with keras_internals.strategy_scope(self._model):
            examples = sum(map(statistics.examples_in, batches))
            if backend.placement.process()[1] > 1:
                examples = int(backend.placement.summed_over_processes(np.array([examples], "float32"))[0])
            for engine in self._engines:
                engine.link.batch_size = examples
                _choose_again(engine, _open_to_choice(engine))


def _open_to_choice(engine: Engine) -> list[Entry]:
    return [entry for entry in engine.store.listed() if not (entry.role.treatment and entry.role.treatment.is_final)]


def _choose_again(engine: Engine, entries: Sequence[Entry]) -> None:
    """A variable that a loop of one's own has already trained keeps its treatment, since its slots belong to that."""
    chosen, counts = choices.treatments(engine, entries), engine.store.counts(UPDATES, entries).get()
    roles = {}
    for entry, new, count in zip(entries, chosen, counts, strict=True):
        old = entry.role.treatment
        roles[entry] = entry.role._replace(treatment=old._replace(is_final=True) if old and count else new)
    engine.take_roles(roles)
