"""`autocast`: the products of a float32 model in float16, and all else as it was.

`switch` marks the layers of a model. While a marked layer runs, `calls` hands each product that
TensorFlow is asked for to `products`, which runs it and its gradient on the narrow `operands`.
`axes` labels their axes, and `slices` says which of their entries share a scale. `gradients`
attaches a gradient to a result, in a form that survives TensorFlow's transformations. `summary`
lists what ran.
`recompute` and `pooling` change no value. They keep XLA from storing float32 tensors.
"""
