"""Other libraries' recipes. Each factory takes that library's argument names and defaults, and gives its numbers.

Further keywords (`groups`, `guards`, `use_ema`, ...) go on to the keras-optx optimizer that it returns.
"""

from keras_optx.compat import chainer, ding, hetu, mxnet, tfa, torch

__all__ = ["chainer", "ding", "hetu", "mxnet", "tfa", "torch"]
