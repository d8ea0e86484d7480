"""One optimizer step: its formulas, the passes that they need, and running those."""
