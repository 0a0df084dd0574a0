"""What several features take from TensorFlow or Keras beyond their documented interface.

A helper that only one module needs stands in that module. `tests/compat/` shows that each of them
still has its effect, and `patches.py` lists all that the package replaces.
"""
