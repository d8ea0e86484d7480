"""One file for each family of optimizers. They are written with `keras_optx.rules`, as anyone's can be."""

from keras_optx.optimizers.adabound import AdaBound, AMSBound
from keras_optx.optimizers.adadelta import Adadelta
from keras_optx.optimizers.adafactor import Adafactor
from keras_optx.optimizers.adagrad import Adagrad
from keras_optx.optimizers.adam import Adam, AdamW, AMSGrad, LazyAdam
from keras_optx.optimizers.adamax import Adamax
from keras_optx.optimizers.adan import Adan
from keras_optx.optimizers.ademamix import AdEMAMix
from keras_optx.optimizers.ftrl import Ftrl
from keras_optx.optimizers.layerwise import LARS, Lamb
from keras_optx.optimizers.lion import Lion
from keras_optx.optimizers.lookahead import Lookahead
from keras_optx.optimizers.muon import Muon
from keras_optx.optimizers.nadam import Nadam
from keras_optx.optimizers.novograd import NovoGrad
from keras_optx.optimizers.prodigy import Prodigy
from keras_optx.optimizers.radam import AdaBelief, RAdam
from keras_optx.optimizers.rmsprop import RMSprop
from keras_optx.optimizers.schedule_free import ScheduleFreeAdamW
from keras_optx.optimizers.sgd import SGD
from keras_optx.optimizers.shampoo import SOAP, Shampoo
from keras_optx.optimizers.swa import SWA
from keras_optx.optimizers.yogi import Yogi

__all__ = [
    "LARS",
    "SGD",
    "SOAP",
    "SWA",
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
    "Lamb",
    "LazyAdam",
    "Lion",
    "Lookahead",
    "Muon",
    "Nadam",
    "NovoGrad",
    "Prodigy",
    "RAdam",
    "RMSprop",
    "ScheduleFreeAdamW",
    "Shampoo",
    "Yogi",
]
