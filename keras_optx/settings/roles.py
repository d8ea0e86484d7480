"""What each variable is for, as the layer that owns it knows."""

import dataclasses
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import keras
from keras import layers

from keras_optx.interface import Variable, backend, keras_internals
from keras_optx.ir.matrices import squarest_split

KINDS = ("embedding", "matrix", "head", "bias", "norm", "other")
_LINEAR_KINDS = KINDS[:3]

_NORM = re.compile(r"Norm(alization)?(\d[dD])?$")
_CONVOLUTIONS = (layers.Conv1D, layers.Conv2D, layers.Conv3D)
_TRANSPOSED = (layers.Conv1DTranspose, layers.Conv2DTranspose, layers.Conv3DTranspose)
_SEPARABLE = (layers.SeparableConv1D, layers.SeparableConv2D)
DEPTHWISE_LAYERS = (layers.DepthwiseConv1D, layers.DepthwiseConv2D)
LINEAR_LAYERS = (layers.Dense, layers.EinsumDense, *_CONVOLUTIONS, *_TRANSPOSED, *_SEPARABLE)


class Treatment(NamedTuple):
    """What `recommended` has chosen for a variable. The numbers are multiples of the optimizer's learning rate."""

    rate: float
    reason: str
    is_final: bool  # Otherwise it is chosen again when the first batch is seen.
    age_decay: float = 0.0
    is_orthogonal: bool = False
    has_fewer_steps: bool = False  # One less than `ns_steps`.


class Role(NamedTuple):
    """What a variable is for.

    Attributes:
        kind: `"embedding"`, `"matrix"`, `"head"`, `"bias"`, `"norm"` or `"other"`. The first three are linear maps.
        inputs, outputs: Of a linear map, the axes that it sums over, and those that it gives.
        stack: Its axes along which separate maps lie side by side, as experts do.
        treatment: What `recommended` has chosen for the variable, or `None` under another optimizer.
    """

    kind: str
    inputs: tuple[int, ...] = ()
    outputs: tuple[int, ...] = ()
    stack: tuple[int, ...] = ()
    treatment: Treatment | None = None

    @property
    def is_linear(self) -> bool:
        return self.kind in _LINEAR_KINDS

    def as_head(self) -> "Role":
        """The role of the same variable in a layer that gives the model's output."""
        return self._replace(kind="head") if self.kind == "matrix" else self


@dataclasses.dataclass(frozen=True)
class ByRole:
    kinds: tuple[str, ...]


def role(*kinds: str) -> ByRole:
    """Selects the variables that have any of these roles, wherever a `Group`'s first argument is taken.

    Args:
        *kinds: `"embedding"`; `"matrix"`, for the kernel of a dense, convolutional, recurrent or attention layer;
            `"head"`, for a kernel that gives the model's output; `"bias"`; `"norm"`, for the scale and the offset of a
            normalization; or `"other"`.
    """
    if not kinds or not all(isinstance(kind, str) and kind in KINDS for kind in kinds):
        raise ValueError(f"`role` takes one or more of {KINDS}. Received: {kinds!r}")
    return ByRole(tuple(map(str, kinds)))


def path_of(variable: Variable) -> str:
    return getattr(variable, "path", None) or variable.name


def guess(variable: Variable, name: str | None = None) -> Role:
    """A variable's role by its name and its shape, for when its layer is not known or does not tell."""
    path = name or path_of(variable).removesuffix(":0")
    if ending := re.search("(?:^|[/_])(bias|gamma|beta|scale)$", path):
        return Role("bias" if ending[1] == "bias" else "norm")
    if len(variable.shape) < 2:
        return Role("other")
    if "embedding" in path.lower():
        return _squarest(variable, "embedding", inputs_come_first=True)
    return _squarest(variable, "matrix", inputs_come_first="kernel" in path.rpartition("/")[2])


def _squarest(variable: Variable, kind: str, inputs_come_first: bool) -> Role:
    axes, split = tuple(range(len(variable.shape))), squarest_split(tuple(variable.shape))
    first, second = axes[:split], axes[split:]
    return Role(kind, first, second) if inputs_come_first else Role(kind, second, first)


def of_model(model: keras.Layer) -> dict[object, Role]:
    """The role of each of a model's variables, by its identity. A shared one gets it from its first layer."""
    of_heads = set(map(id, heads(model)))
    found: dict[object, Role] = {}
    for layer in keras_internals.all_layers(model):
        is_head = id(layer) in of_heads
        if isinstance(layer, layers.TorchModuleWrapper):
            found = backend.modules.roles(layer, is_head) | found
        for variable in keras_internals.own_weights(layer):
            own = _read(layer, variable) or guess(variable)
            found.setdefault(backend.identity(variable), own.as_head() if is_head else own)
    return found


def is_a_norm(layer: object) -> bool:
    """Whether a layer is a normalization. It goes by class names, since KerasHub's and PyTorch's share no base."""
    return not isinstance(layer, layers.Wrapper) and any(_NORM.search(cls.__name__) for cls in type(layer).__mro__)


def trained_batch_norms(model: keras.Layer) -> list[Any]:
    """A model's trainable batch normalizations, both Keras's layers and PyTorch's modules."""
    found = []
    for layer in (layer for layer in keras_internals.all_layers(model) if layer.trainable and layer.built):
        found += [layer] if isinstance(layer, layers.BatchNormalization) else backend.modules.batch_norms(layer)
    return list(dict.fromkeys(found))


def _read(layer: keras.Layer, variable: Variable) -> Role | None:
    name, axes = variable.name, tuple(range(len(variable.shape)))
    last_gives = Role("matrix", axes[:-1], axes[-1:])
    if is_a_norm(layer) and len(axes) < 2:
        return Role("norm")
    if isinstance(layer, layers.PReLU | layers.Attention):
        return Role("other")
    if len(axes) < 2:
        return None
    if isinstance(layer, layers.Embedding):
        return last_gives._replace(kind="head" if name == "reverse_embeddings" else "embedding")
    if name.endswith("kernel") or name == "lora_kernel_a":
        return _of_kernel(layer, name, variable, last_gives)
    if name == "lora_kernel_b":
        return last_gives
    if re.search("Experts|MoEBlock", type(layer).__name__) and len(axes) == 3:  # KerasHub's.
        return Role("matrix", (1,), (2,), stack=(0,))
    return None


def _of_kernel(layer: keras.Layer, name: str, variable: Variable, last_gives: Role) -> Role | None:
    is_by_channel = isinstance(layer, _CONVOLUTIONS) and layer.groups > 1 and variable.shape[-2] == 1
    if is_by_channel or name == "depthwise_kernel" or isinstance(layer, DEPTHWISE_LAYERS):
        return Role("other")
    if isinstance(layer, layers.EinsumDense):
        return _of_equation(layer.equation, len(variable.shape))
    if isinstance(layer, _TRANSPOSED):
        return Role("matrix", last_gives.outputs, last_gives.inputs)
    is_a_cell = hasattr(layer, "state_size")
    return last_gives if is_a_cell or isinstance(layer, LINEAR_LAYERS) else None


def _of_equation(equation: str, rank: int) -> Role | None:
    parts = re.fullmatch(r"([\w.]+),(\w+)->([\w.]+)", equation)
    if not parts or len(parts[2]) != rank:
        return None

    def axes(is_given: bool, is_returned: bool) -> tuple[int, ...]:
        return tuple(i for i, x in enumerate(parts[2]) if (x in parts[1], x in parts[3]) == (is_given, is_returned))

    found = Role("matrix", axes(True, False), axes(False, True), axes(True, True))
    return (
        found
        if found.inputs and found.outputs and len(found.inputs + found.outputs + found.stack) == rank
        else Role("other")
    )


def heads(model: keras.Layer) -> Iterator[keras.Layer]:
    """The linear layers whose results the model returns, with no weights and no other branch in between."""
    outputs = keras_internals.symbolic_outputs(model)
    for last in map(_last_with_weights, outputs) if outputs else _with_weights(getattr(model, "layers", ()))[-1:]:
        while isinstance(last, layers.Wrapper):
            last = last.layer
        if isinstance(last, keras.Model):
            yield from heads(last)
        elif isinstance(last, (*LINEAR_LAYERS, layers.TorchModuleWrapper)):
            yield last


def _with_weights(candidates: Sequence[keras.Layer]) -> list[keras.Layer]:
    return [layer for layer in candidates if layer.weights]


def _last_with_weights(tensor: keras.KerasTensor) -> keras.Layer | None:
    while True:
        operation, inputs = keras_internals.maker_of(tensor)
        if getattr(operation, "weights", None) and not isinstance(operation, layers.Normalization):
            return operation
        if len(inputs) != 1:
            return None
        (tensor,) = inputs
