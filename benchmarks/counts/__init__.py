"""Exported steps: counted for a GPU without one, or replayed on one through JAX."""
