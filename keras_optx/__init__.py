"""Fused optimizers for Keras 3."""

from keras_optx import callbacks, compat, guards, schedules
from keras_optx.backends import backend as _backend
from keras_optx.catalogue import create, from_keras
from keras_optx.groups import Group, layerwise_decay
from keras_optx.loss_scale import LossScaleOptimizer
from keras_optx.lowering import load_ops, set_lowering
from keras_optx.native.toolchain import NativeUnavailableError
from keras_optx.optimizer import Optimizer
from keras_optx.optimizers.adabound import AdaBound, AMSBound
from keras_optx.optimizers.adadelta import Adadelta
from keras_optx.optimizers.adagrad import Adagrad
from keras_optx.optimizers.adam import Adam, AdamW, AMSGrad, LazyAdam
from keras_optx.optimizers.rmsprop import RMSprop
from keras_optx.optimizers.sgd import SGD

if _backend.name == "tensorflow":
    from keras_optx import distribute as distribute

__version__ = "0.1.0"

__all__ = [
    "SGD",
    "AMSBound",
    "AMSGrad",
    "AdaBound",
    "Adadelta",
    "Adagrad",
    "Adam",
    "AdamW",
    "Group",
    "LazyAdam",
    "LossScaleOptimizer",
    "NativeUnavailableError",
    "Optimizer",
    "RMSprop",
    "callbacks",
    "compat",
    "create",
    "from_keras",
    "guards",
    "layerwise_decay",
    "load_ops",
    "schedules",
    "set_lowering",
]
