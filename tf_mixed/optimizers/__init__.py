"""The Keras optimizers, which own the variables and share one step:

scale_loss -> backward pass -> unscale -> reduce -> check -> guarded update -> next scales
"""
