"""Fused optimizers for Keras 3."""

from keras.optimizers import MultiOptimizer, OptimizerMap, serialize

from keras_optx import callbacks, compat, guards, rules, schedules, testing
from keras_optx.backends import backend as _backend
from keras_optx.catalogue import create, deserialize, from_keras, get
from keras_optx.groups import Group, layerwise_decay
from keras_optx.loss_scale import LossScaleOptimizer
from keras_optx.lowering import load_ops, set_lowering
from keras_optx.native.toolchain import NativeUnavailableError
from keras_optx.optimizer import Optimizer
from keras_optx.optimizers import (
    LARS,
    SGD,
    AdaBelief,
    AdaBound,
    Adadelta,
    Adafactor,
    Adagrad,
    Adam,
    Adamax,
    AdamW,
    Adan,
    AdEMAMix,
    AMSBound,
    AMSGrad,
    Ftrl,
    Lamb,
    LazyAdam,
    Lion,
    Lookahead,
    Muon,
    Nadam,
    NovoGrad,
    RAdam,
    RMSprop,
    ScheduleFreeAdamW,
    Yogi,
)
from keras_optx.wrapper import Wrapper

if _backend.name == "tensorflow":
    from keras_optx import distribute as distribute

__version__ = "0.1.0"

__all__ = [
    "LARS",
    "SGD",
    "AMSBound",
    "AMSGrad",
    "AdEMAMix",
    "AdaBelief",
    "AdaBound",
    "Adadelta",
    "Adafactor",
    "Adagrad",
    "Adam",
    "AdamW",
    "Adamax",
    "Adan",
    "Ftrl",
    "Group",
    "Lamb",
    "LazyAdam",
    "Lion",
    "Lookahead",
    "LossScaleOptimizer",
    "MultiOptimizer",
    "Muon",
    "Nadam",
    "NativeUnavailableError",
    "NovoGrad",
    "Optimizer",
    "OptimizerMap",
    "RAdam",
    "RMSprop",
    "ScheduleFreeAdamW",
    "Wrapper",
    "Yogi",
    "callbacks",
    "compat",
    "create",
    "deserialize",
    "from_keras",
    "get",
    "guards",
    "layerwise_decay",
    "load_ops",
    "rules",
    "schedules",
    "serialize",
    "set_lowering",
    "testing",
]
