"""One file for each family of optimizers."""
