"""A gradient scale for each layer, which `AdaptiveLossScaleOptimizer` uses.

`scaler.py` holds the state, `backward/` emits the backward pass, and `rules/` move the scales.
"""
