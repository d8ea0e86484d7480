"""Hyperparameters: how they are declared, their values, and the groups that override them."""
