"""Who is trained: the variables, their gradients and their model, and what can be told of past steps."""

from keras_optx.engine.engine import Engine

__all__ = ["Engine"]
