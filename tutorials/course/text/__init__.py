"""Texts: their readers, and BERT. Only `bert.py` imports KerasHub."""
