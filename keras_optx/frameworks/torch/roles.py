"""The roles of the parameters of PyTorch's own modules, which Keras wraps in variables that have no names."""

from collections.abc import Hashable

import keras
from torch import nn

from keras_optx.interface import Variable, keras_internals
from keras_optx.settings import roles
from keras_optx.settings.roles import Role

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
_TRANSPOSED = (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
_LINEAR = (nn.Linear, *_CONVOLUTIONS, *_TRANSPOSED)


def roles_in(wrapper: keras.layers.TorchModuleWrapper, gives_output: bool) -> dict[Hashable, Role]:
    variables = keras_internals.own_weights(wrapper)
    variable_of = dict(zip(map(id, keras_internals.tensors_of(variables)), variables, strict=True))
    last = _last_with_parameters(wrapper.module) if gives_output else None
    found: dict[Hashable, Role] = {}
    for module in wrapper.module.modules():
        for name, parameter in module.named_parameters(recurse=False):
            if (variable := variable_of.get(id(parameter))) is not None:
                role = _read(module, name, variable) or roles.guess(variable, name)
                found.setdefault(id(variable), role.as_head() if module is last and isinstance(last, _LINEAR) else role)
    return found


def _read(module: nn.Module, name: str, variable: Variable) -> Role | None:
    first, rest = (0,), tuple(range(1, len(variable.shape)))
    if roles.is_a_norm(module):
        return Role("norm")
    if "bias" in name.split("_"):  # As in a recurrent module's `bias_ih_l0`.
        return Role("bias")
    if name != "weight":
        return None
    if isinstance(module, nn.Embedding | nn.EmbeddingBag):
        return Role("embedding", first, rest)
    if isinstance(module, (*_CONVOLUTIONS, *_TRANSPOSED)) and 1 < module.groups == module.in_channels:
        return Role("other")
    if isinstance(module, _TRANSPOSED):
        return Role("matrix", first, rest)
    return Role("matrix", rest, first) if isinstance(module, (*_LINEAR, nn.Bilinear)) else None


def _last_with_parameters(module: nn.Module) -> nn.Module:
    """The module's last part that has parameters. Only a `Sequential` tells the order in which its parts run."""
    parts = [part for part in module if list(part.parameters())] if isinstance(module, nn.Sequential) else []
    return _last_with_parameters(parts[-1]) if parts else module
