"""The base classes of our optimizers, which put Keras's interface on the engine."""
