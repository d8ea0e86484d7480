"""What decides the order of a run's data, so that a resumed run gets the batches that it would have had."""

from collections.abc import Callable
from typing import Any

from keras_optx.callbacks.randomness import Generators, Journal, States
from keras_optx.data.keras_data import Extent, FitData, Moment, Reader
from keras_optx.saving import archive


class DataOrder:
    """Notes the generators of random numbers at each moment when data may draw from them, and replays those moments.

    `saved` is a checkpoint that holds what `take` gave, or is empty. The object is made before Keras first looks at the
    data, and gives the generators the states that they had at that point of the saved run.
    """

    def __init__(self, data: FitData, saved: Any) -> None:
        self._data, self._generators = data, Generators()
        self._seed = saved.get("order_seed")
        self._extents: dict[int, Extent] = dict(saved.get("extents_of_epochs", {}))
        self._at_save = archive.loaded(saved.get("random"))
        self._at_fit = archive.loaded(saved.get("random_at_fit")) or self._generators.states()
        self._after_batch: States | None = None
        self._journal = Journal(archive.loaded(saved.get("random_at_moments")))
        self._saved_moments = self._journal.read() or self._adopt_older_moments(saved)
        self._generators.set(self._at_fit)
        self._validations = [states for (_, at), states in self._saved_moments.items() if at == Moment.VALIDATION]
        self._at_validation: States | None = None
        data.before_validation, data.on_validation_data = self._before_validation, self._pass_validations

    def _adopt_older_moments(self, saved: Any) -> dict[tuple[int, str], States]:
        """A file of 0.2.0 has them only for the pass over the data that is under way."""
        if start := archive.loaded(saved.get("start_of_pass")):
            self._journal.note(start["epoch"] - 1, Moment.END, start["random_at_iterator"] or {})
            self._journal.note(start["epoch"], Moment.START, start["random"])
        if at_epoch := archive.loaded(saved.get("random_at_epoch")):
            self._journal.note(saved["position"]["epoch"], Moment.START, at_epoch)
        return self._journal.read()

    def begin(self) -> list[str]:
        """Returns what keeps a second start of the script from getting the same batches."""
        training = self._data.training
        self._seed = training.fix_order(self._seed)
        self._generators.of_loader = training.source.generators
        return list(training.obstacles(self._generators.numpy_has_moved_from(self._at_fit)))

    def take(self) -> dict[str, Any]:
        return {
            "random": self._generators.states(),
            "random_at_fit": self._at_fit,
            "random_at_moments": self._journal.packed(),
            "extents_of_epochs": self._extents,
            "order_seed": self._seed,
        }

    def note(self, epoch: int, moment: Moment) -> None:
        self._journal.note(epoch, moment, self._generators.states())

    def end_batch(self) -> None:
        self._after_batch = self._generators.states()  # Only later is it known whether this batch was the last.

    def end_epoch(self, epoch: int, extent: Extent) -> None:
        self._extents[epoch] = extent
        self._journal.note(epoch, Moment.END, self._after_batch or self._at_save or {})

    def pass_epochs(self, first: int, stop: int) -> None:
        for epoch in range(first, stop):
            self._data.training.pass_epoch(self._extents.get(epoch), self._reach_in(epoch), epoch + 1 == stop)

    def pass_batches(self, epoch: int, count: int, logs: dict[str, Any]) -> None:
        self._data.training.pass_batches(count, self._reach_in(epoch), logs)

    def go_on(self) -> None:
        """Sets the generators to where the saved run left them."""
        self._set(self._at_save)

    def _reach_in(self, epoch: int) -> Callable[[Moment], None]:
        return lambda moment: self._set(self._saved_moments.get((epoch, moment)))

    def _set(self, states: States | None) -> None:
        """A thread that reads ahead was at an unknown batch, so a generator that it uses has to follow the replay."""
        self._generators.set(states or {}, unless_drawn_from=self._data.training.is_reading_ahead)

    def _before_validation(self, epoch: int) -> None:
        self._data.training.end_epoch()
        self.note(epoch, Moment.VALIDATION)
        if self._validations:  # Keras is about to take its first look at the validation data.
            self._at_validation = self._generators.states()
            self._set(self._validations[0])

    def _pass_validations(self, validation: Reader) -> None:
        for index, states in enumerate(self._validations if validation.source.data is not None else ()):
            if index:
                self._set(states)
            validation.pass_validation()
        self._set(self._at_validation)
        self._validations = []
