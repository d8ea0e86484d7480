"""Which variables are pretrained, and their rate. `benchmarks/fine_tuning.py` is the evidence for the numbers."""

import itertools
import math
import warnings
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import keras

from keras_optx.engine.engine import Engine
from keras_optx.interface import Variable, backend
from keras_optx.recommendation.probe import Probe
from keras_optx.saving import lora
from keras_optx.settings import roles
from keras_optx.settings.selection import Candidates, Selection, path_of

ALL_BUT_THE_HEAD = [roles.role(*(kind for kind in roles.KINDS if kind != "head"))]

_CHANGE_IN_A_STEP = 0.8  # Of the features, if all the elements of a step had the full rate and the gradient's sign.
_WITH_BATCH_NORM = 30.0  # It takes out again most of what a step does to the features.
_HIGHEST_RATE = 0.01


class Rate(NamedTuple):
    value: float
    reason: str


_UNMEASURED = "It is pretrained, and no batch has shown how far a step moves the model."
USUAL_RATES = {False: Rate(5e-5, _UNMEASURED), True: Rate(2e-3, _UNMEASURED)}  # By whether it is a factor of LoRA's.


def is_factor(variable: Variable) -> bool:
    return lora.is_factor(variable.name)


def among(engine: Engine, selection: Selection | None, variables: Sequence[Variable]) -> set[Hashable]:
    """The identities of the variables that are pretrained. LoRA's factors always change a pretrained kernel."""
    found = {backend.identity(variable) for variable in variables if is_factor(variable)}
    if selection is None:
        return found
    weights, given = engine.roster.model_weights(), engine.roster.candidates(variables)
    selection.restore(engine.roster.candidates(engine.listed_variables()), weights)
    for candidates in filter(None, (given, weights)):
        named = set(selection.positions(candidates))
        named -= {bias for kernel, bias in _head_kernels_and_biases(candidates) if kernel not in named}
        found |= {candidates.keys[position] for position in named}
    return found & set(given.keys)


def _head_kernels_and_biases(candidates: Candidates) -> list[tuple[int, int]]:
    pairs = itertools.pairwise(enumerate(role.kind for role in candidates.roles))
    return [(first, second) for (first, kind), (second, following) in pairs if (kind, following) == ("head", "bias")]


def check_matches(selection: Selection | None, weights: Candidates | None) -> None:
    if selection is None or not weights:
        return
    selection.restore(Candidates([]), weights)
    if not selection.positions(weights):
        paths = ", ".join(map(path_of, weights.variables[:4]))
        raise ValueError(
            f"Argument `pretrained` matches none of the model's variables. Their paths look like: {paths}."
        )


def measured_rates(model: keras.Model, variables: Sequence[Variable], batch: Any) -> Mapping[bool, Rate]:
    """The rates of pretrained `variables`, as in `USUAL_RATES`, from how far a step of each kind moves the model."""
    probe, rates = Probe(model, variables, batch), dict(USUAL_RATES)
    for of_lora in sorted(set(map(is_factor, variables))):
        try:
            sensitivity = probe.sensitivity([v for v in variables if is_factor(v) == of_lora], rates[of_lora].value)
        except Exception as error:  # A `train_step` of one's own may call the model in a way of its own.
            _warn_unmeasured(rates[of_lora], f"Calling it on the batch raised {type(error).__name__}: {error}")
            break
        if math.isnan(sensitivity):
            _warn_unmeasured(rates[of_lora], "Its first batch gave no finite gradient.")
        else:
            rates[of_lora] = _rate_for(sensitivity, 2 * probe.norms_on_batch >= max(_kernels_in(model), 1))
    return rates


def _rate_for(sensitivity: float, has_batch_norm: bool) -> Rate:
    rate = min(_CHANGE_IN_A_STEP / sensitivity * (_WITH_BATCH_NORM if has_batch_norm else 1), _HIGHEST_RATE)
    reason = f"It is pretrained, and a step of {0.1 / sensitivity:.1g} changed the model's features by a tenth."
    reason += " Batch normalization runs on each batch, which allows a higher rate." * has_batch_norm
    return Rate(float(f"{rate:.2g}"), reason)  # Machines round the sums differently, and each should get the same.


def _kernels_in(model: keras.Model) -> int:
    known = roles.of_model(model)
    return sum(known[backend.identity(variable)].kind == "matrix" for variable in model.trainable_variables)


def _warn_unmeasured(rate: Rate, cause: str) -> None:
    warnings.warn(
        f"`recommended` could not measure the pretrained model, and takes a rate of {rate.value:g} for it. Give a "
        f"`learning_rate` to choose another. {cause}",
        stacklevel=2,
    )
