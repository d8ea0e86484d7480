"""The public functions that work on a whole model or optimizer."""
