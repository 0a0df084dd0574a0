"""Callbacks that show and explain what the loss scale does."""
