"""Hyperparameters: how they are declared, their values, and the groups that override them."""

from keras_optx.settings.values import DEFAULT, FALL_BACK, RATE, Key, Settings, Structure

__all__ = ["DEFAULT", "FALL_BACK", "RATE", "Key", "Settings", "Structure"]
