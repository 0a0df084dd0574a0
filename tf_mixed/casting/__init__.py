"""`autocast`: the products of a float32 model in float16, and all else as it was.

A product is a matrix multiplication or a convolution. *Narrow* means float16, and *wide* float32.
One product passes through these modules, in order:

    marking     wraps each layer's `call`, and decides whether a product may be narrow
    calls       intercepts TensorFlow's function for the op, while such a layer runs
    products    runs the product, and later the two products of its gradient
    slices      chooses which entries of an operand share a scale
    operands    measures an operand, scales it and casts it
    gradients   attaches the gradient, in a form that survives TensorFlow's transformations
    summary     records the product for `autocast_summary`

`recompute` and `pooling` change no value. They keep XLA from storing float32 tensors.
"""
