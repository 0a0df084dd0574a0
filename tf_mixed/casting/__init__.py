"""`autocast`: the products of a float32 model in float16, and all else as it was.

A product is a matrix multiplication or a convolution. *Narrow* means float16, and *wide* float32.
`tf_mixed/autocasting.py` has the function itself. One product passes through these modules:

    marking     wraps each layer's `call`, so that an `AutocastCall` is the handler while it runs
    calls       intercepts TensorFlow's function for the op, and gives the handler a `Call`
    marking     decides whether the product may be narrow, by the labels from `graph/axes.py`
    products    runs it in `multiply`. The backward pass enters at `_gradients`
    slices      chooses which entries of an operand share a scale
    operands    measures an operand, scales it and casts it
    gradients   attaches the gradient, in a form that survives TensorFlow's transformations
    summary     records the product for `autocast_summary`

`recompute` and `pooling` change no value. They keep XLA from storing float32 tensors.
"""
