"""The variables of a model in training, and the state of its optimizers."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import keras
import numpy as np

from keras_optx.base.optimizer import Optimizer, parts_of, parts_within
from keras_optx.interface import Variable, backend, keras_internals
from keras_optx.saving import archive, former_recipe
from keras_optx.saving.matching import Loading
from keras_optx.state import blocks

Saved = Mapping[str, Any]


class ModelState:
    """Saves a model's variables as they are, so that LoRA's factors stay apart and quantized weights stay so."""

    def __init__(self, model: keras.Model, more_optimizers: Sequence[keras.optimizers.Optimizer]) -> None:
        self._model, self._more_optimizers = model, more_optimizers
        self._trainable_at_first = {id(layer): layer.trainable for layer in keras_internals.all_layers(model)}

    def take(self) -> dict[str, Any]:
        model = self._model
        return {
            "layers": self._layers(),
            "trainable": self._trainable_if_changed(),
            "paths": [variable.path for variable in model.variables],
            "variables": [archive.Finite(v) if v.trainable else v for v in model.variables],
            "buffers": backend.modules.buffers(model),
            "metrics": list(model.metrics_variables),
            "copies_of_variables": _unlike_copies(model.variables),
            "copies_of_metrics": _unlike_copies(model.metrics_variables),
            "global_seeds": keras_internals.global_seeds(create=False),
            "optimizers": list(map(self._of_optimizer, self._optimizers())),
        }

    def parts(self) -> list[Any]:
        """The layers, metrics, optimizers and variables whose state this object saves."""
        model = self._model
        return [*keras_internals.all_layers(model), *self._optimizers(), *model.variables, *model.metrics_variables]

    def lacks_parts_of(self, saved: Saved) -> bool:
        """Whether the model lacks saved variables. TensorFlow builds a model and its metrics only in the first step."""
        model = self._model
        return len(model.variables) < len(saved["variables"]) or len(model.metrics_variables) < len(saved["metrics"])

    def check(self, saved: Saved) -> None:
        """Raises a `ValueError` that names the first difference, and changes no value.

        It may build optimizers, and freeze or unfreeze layers as the saved run had.
        """
        model = self._model
        theirs = [_described(path, x) for path, x in zip(saved["paths"], saved["variables"], strict=True)]
        _compare("variable", theirs, [_described(variable.path, variable) for variable in model.variables])
        _compare("layer with weights", [(name, name) for name in saved["layers"]], [(n, n) for n in self._layers()])
        _compare(
            "buffer", *([_described("", x) for x in own] for own in (saved["buffers"], backend.modules.buffers(model)))
        )
        self._compare_optimizers(saved["optimizers"])
        self._follow_trainable(saved.get("trainable") or [])
        for optimizer, own in self._paired_with(saved):
            if own["trains"] and not optimizer.built:
                with keras_internals.strategy_scope(model):
                    optimizer.build([v for i in own["trains"] if (v := model.variables[i]).trainable])
            if isinstance(optimizer, Optimizer):
                parts_of(optimizer).io.check(own["state"], Loading())
            else:
                listed = own["variables"], keras_internals.own_variables(optimizer)
                _compare(f"variable of {own['class_name']}", *([_described("", x) for x in xs] for xs in listed))

    def _compare_optimizers(self, saved: Sequence[Saved]) -> None:
        optimizers, theirs = self._optimizers(), [own["class_name"] for own in saved]
        for position, (optimizer, own) in enumerate(zip(optimizers, saved, strict=False)):
            if isinstance(optimizer, Optimizer) and "state" in own:
                theirs[position] = former_recipe.class_after_upgrade(parts_of(optimizer).engine, own["state"])
        ours = [type(optimizer).__name__ for optimizer in optimizers]
        _compare("optimizer", *([(name, name) for name in names] for names in (theirs, ours)))

    def _trainable_if_changed(self) -> list[bool] | None:
        """Which layers are trainable, if a callback has frozen or unfrozen any. Otherwise the script decides."""
        layers = keras_internals.all_layers(self._model)
        has_changed = any(self._trainable_at_first.get(id(x), x.trainable) != x.trainable for x in layers)
        return [layer.trainable for layer in layers] if has_changed else None

    def _follow_trainable(self, flags: Sequence[bool]) -> None:
        layers = keras_internals.all_layers(self._model)
        if len(flags) != len(layers) or flags == [layer.trainable for layer in layers]:
            return
        for layer, flag in zip(layers, flags, strict=True):  # Each comes before its parts, which it also sets.
            if layer.trainable != flag:
                layer.trainable = flag
        with keras_internals.strategy_scope(self._model):
            for parts in parts_within(self._model.optimizer):
                parts.engine.retrace(self._model)

    def restore(self, saved: Saved) -> None:
        _assign(self._model.variables, saved["variables"])
        _assign_copies(self._model.variables, saved.get("copies_of_variables", {}))
        for buffer, value in zip(backend.modules.buffers(self._model), saved["buffers"], strict=True):
            backend.modules.fill_buffer(buffer, np.asarray(value))
        for optimizer, own in self._paired_with(saved):
            if isinstance(optimizer, Optimizer):
                parts_of(optimizer).io.restore(own["state"], Loading())
            else:
                _assign(keras_internals.own_variables(optimizer), own["variables"])
        if saved["global_seeds"] is not None:
            blocks.assign(keras_internals.global_seeds(create=True), saved["global_seeds"])
        if [tuple(v.shape) for v in self._model.metrics_variables] == [x.shape for x in saved["metrics"]]:
            _assign(self._model.metrics_variables, saved["metrics"])
            _assign_copies(self._model.metrics_variables, saved.get("copies_of_metrics", {}))

    def _paired_with(self, saved: Saved) -> Iterator[tuple[keras.optimizers.Optimizer, Saved]]:
        """Each optimizer with its saved state, unless it had not been built when the run was saved."""
        pairs = zip(self._optimizers(), saved["optimizers"], strict=True)
        return ((optimizer, own) for optimizer, own in pairs if own["trains"] is not None)

    def _layers(self) -> list[str]:
        layers = keras_internals.all_layers(self._model)
        return [type(layer).__name__ for layer in layers if keras_internals.own_weights(layer)]

    def _optimizers(self) -> list[keras.optimizers.Optimizer]:
        return keras_internals.with_inner([*keras_internals.optimizers_in(self._model), *self._more_optimizers])

    def _of_optimizer(self, optimizer: keras.optimizers.Optimizer) -> dict[str, Any]:
        known = {"class_name": type(optimizer).__name__, "trains": self._positions_of(optimizer)}
        if isinstance(optimizer, Optimizer):
            return known | {"state": parts_of(optimizer).io.take(lambda variable: variable)}
        return known | {"variables": keras_internals.own_variables(optimizer)}

    def _positions_of(self, optimizer: keras.optimizers.Optimizer) -> list[int] | None:
        """The positions, among the model's variables, of those that the optimizer trains."""
        if not optimizer.built:
            return None
        positions = {backend.identity(variable): i for i, variable in enumerate(self._model.variables)}
        trained = [
            variable
            for inner in keras_internals.unwrap_all(optimizer)
            for variable in (
                parts_of(inner).engine.listed_variables()
                if isinstance(inner, Optimizer)
                else keras_internals.stock_variables(inner)
            )
        ]
        if stranger := next((v.name for v in trained if backend.identity(v) not in positions), None):
            raise ValueError(
                f"`Checkpoint` saves the model's variables, and the optimizer '{optimizer.name}' also trains "
                f"'{stranger}'. Make that an attribute of the model."
            )
        found = [positions[backend.identity(variable)] for variable in trained]
        return sorted(found) if len(keras_internals.unwrap_all(optimizer)) > 1 else found


def _described(path: str, x: Any) -> tuple[Any, str]:
    """What has to match of a variable, and its description. The numbers in automatic names differ between runs."""
    shape = tuple(x.shape)
    dtype = x.dtype.name if isinstance(x, archive.InArchive) else backend.dtype_of(x)
    name = re.sub(r"_\d+$", "", path.rpartition("/")[2])
    kind = "integer" if "int" in dtype else dtype  # Seeds and counts are as wide as each backend likes.
    return (name, shape, kind), f"'{path}', {dtype} of shape {shape}".removeprefix("'', ")


def _compare(kind: str, theirs: Sequence[tuple[Any, str]], ours: Sequence[tuple[Any, str]]) -> None:
    for position in range(max(len(theirs), len(ours))):
        saved, own = (side[position] if position < len(side) else (None, "missing") for side in (theirs, ours))
        if saved[0] != own[0]:
            raise ValueError(f"Its {kind} at position {position} is {saved[1]}, and this run's is {own[1]}.")


def _assign(variables: Sequence[Variable], values: Sequence[Any]) -> None:
    for variable, value in zip(variables, values, strict=True):
        blocks.assign(variable, value)


def _unlike_copies(variables: Sequence[Variable]) -> dict[int, list[Variable]]:
    """By position, the replicas' copies of each variable that differs between them, as statistics and metrics do."""
    untrained = {
        i: list(backend.placement.copies(variable)) for i, variable in enumerate(variables) if not variable.trainable
    }
    return {
        position: copies
        for position, copies in untrained.items()
        if not all(keras.ops.all(keras.ops.equal(copies[0], copy)) for copy in copies[1:])
    }


def _assign_copies(variables: Sequence[Variable], saved: Mapping[int, Sequence[Any]]) -> None:
    """Gives each replica its saved copy. If their number has changed, all keep the variable's one value."""
    for position, values in saved.items():
        if len(copies := backend.placement.copies(variables[position])) == len(values):
            _assign(copies, values)
