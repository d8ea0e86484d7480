"""Which variables are pretrained, and their rate. `benchmarks/fine_tuning.py` is the evidence for the numbers."""

import itertools
import math
import warnings
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import keras

from keras_optx.engine.engine import Engine
from keras_optx.interface import Variable, backend, keras_internals
from keras_optx.recommendation.probe import Probe
from keras_optx.saving import lora
from keras_optx.settings import roles
from keras_optx.settings.selection import Candidates, Selection, path_of

ALL_BUT_THE_HEAD = [roles.role(*(kind for kind in roles.KINDS if kind != "head"))]

_CHANGE_IN_A_STEP = 0.8  # Of the features, if all the elements of a step had the full rate and the gradient's sign.
_CHANGE_WITH_LORA = 0.25  # One factor starts at 0, so the other's steps add their part only later.
_CHANGE_OF_A_NEW_LAYER = 1.25  # Of each of its outputs, if a whole step pulled one way.
_WITH_BATCH_NORM = 30.0  # Weights before it can take far larger steps than their sensitivity suggests.
_HIGHEST_RATE = 0.01
_USUAL_RATE, _USUAL_RATE_OF_LORA = 5e-5, 2e-3  # Where nothing can be measured.


class ChosenRate(NamedTuple):
    value: float
    reason: str


class Findings(NamedTuple):
    """What measuring a pretrained model has shown.

    Attributes:
        rate: That of the pretrained variables.
        input_sizes: The mean absolute value of each new kernel's inputs, by the kernel's identity.
    """

    rate: ChosenRate | None
    input_sizes: Mapping[Hashable, float]


NO_FINDINGS = Findings(None, {})


def among(engine: Engine, selection: Selection | None, variables: Sequence[Variable]) -> set[Hashable]:
    """The identities of the variables that are pretrained. LoRA's factors always change a pretrained kernel."""
    found = {backend.identity(variable) for variable in variables if _is_factor(variable)}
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
    """The positions of each head's kernel and of its bias, which is new if the kernel is."""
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


def usual_rate(variable: Variable) -> ChosenRate:
    rate = _USUAL_RATE_OF_LORA if _is_factor(variable) else _USUAL_RATE
    return ChosenRate(rate, "It is pretrained, and has not been measured.")


def measured(model: keras.Model, variables: Sequence[Variable], new: Sequence[Variable], batch: Any) -> Findings:
    """Measures the model, for its pretrained `variables` that are being trained, and for its `new` ones."""
    matrices = {key for key, role in roles.of_model(model).items() if role.kind == "matrix"}
    kernels = [v for v in variables if backend.identity(v) in matrices and not _is_factor(v)]
    is_lora = any(map(_is_factor, variables)) and not kernels
    new_keys = set(map(backend.identity, new))
    linear = (layer for layer in keras_internals.all_layers(model) if isinstance(layer, roles.LINEAR_LAYERS))
    first_weights = ((layer, backend.identity(v)) for layer in linear for v in keras_internals.own_weights(layer)[:1])
    new_layers = {key: layer for layer, key in first_weights if key in new_keys}
    try:
        probe = Probe(model, variables, list(new_layers.values()), batch)
        found = probe.measure(_USUAL_RATE_OF_LORA if is_lora else _USUAL_RATE)
    except Exception as error:  # A `train_step` of one's own may call the model in a way of its own.
        return _unmeasured(variables, f"Calling it on the batch raised {type(error).__name__}: {error}")
    sizes = {key: size for key, size in zip(new_layers, found.input_sizes, strict=True) if 0 < size < math.inf}
    if math.isnan(found.sensitivity):
        return _unmeasured(variables, "Its first batch gave no finite gradient.")._replace(input_sizes=sizes)
    rate = (_CHANGE_WITH_LORA if is_lora else _CHANGE_IN_A_STEP) / found.sensitivity
    reason = f"It is pretrained, and a step of {0.1 / found.sensitivity:.1g} changed the model's features by a tenth."
    if 2 * found.norms_on_batch >= len(kernels) > 0:
        rate, reason = rate * _WITH_BATCH_NORM, f"{reason} Batch normalization runs on each batch, which allows more."
    return Findings(ChosenRate(_rounded(min(rate, _HIGHEST_RATE)), reason), sizes)


def rate_for_inputs(count: int, size: float) -> ChosenRate:
    """The rate of a new kernel behind pretrained layers, whose features may have any size."""
    rate = _rounded(min(_CHANGE_OF_A_NEW_LAYER / (count * size), 2 * _HIGHEST_RATE))
    return ChosenRate(rate, f"Its {count:,} inputs, of a size of {size:.2g}, set the rate.")


def _rounded(rate: float) -> float:
    return float(f"{rate:.2g}")  # Machines round the sums differently, and each should get the same rate.


def _is_factor(variable: Variable) -> bool:
    return lora.is_factor(variable.name)


def _unmeasured(variables: Sequence[Variable], cause: str) -> Findings:
    if variables:
        warnings.warn(
            f"`recommended` could not measure the pretrained model, and takes a rate of {_USUAL_RATE:g} for it, or "
            f"{_USUAL_RATE_OF_LORA:g} for LoRA. Give a `learning_rate` to choose another. {cause}",
            stacklevel=2,
        )
    return NO_FINDINGS
