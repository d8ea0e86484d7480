"""Expressions, the tracer, and the programs that it makes. Nothing here imports a framework."""
