"""The Keras optimizers, and the step that they share. docs/contributing.md has an order to read in.

Terms:

    outer scale    what the loss is multiplied by, as under stock Keras
    true gradient  one with all scales taken off
    site           a place in the backward pass where a gradient gets a further scale of its own
    scaler         chooses the scales, takes them off the gradients, and learns from each step
    observation    the numbers by which a scaler moves its scales, such as the loss being finite
    judge          may refuse a step for a cause of its own, as `autocast`'s delayed scaling does
    group          the replicas that take a step together
    split          the point where a compiled step leaves XLA, for a collective: `fit/split.py`

Pickles name the modules of the public classes, so those must keep their names.
"""
