"""Finds float16 trouble in a model, and converts a model so as to avoid it."""
