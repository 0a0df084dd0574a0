"""`autocast`: the products of a float32 model in float16, and all else as it was.

A product is a matrix multiplication or a convolution. *Narrow* means float16, and *wide* float32.
`tf_mixed/autocasting/api.py` has the function itself. One product passes through these modules:

    marking     wraps each layer's `call`, so that an `AutocastCall` is the handler while it runs
    calls       intercepts TensorFlow's function for the op, and gives the handler a `Call`
    handling    decides whether the product may be narrow, by the labels from `graph/axes.py`
    payoff      leaves it in float32 if it cannot gain
    clusters    has XLA compile it, even in a plain graph
    products    runs it in `multiply`. The backward pass enters at `_gradients`
    slices      chooses which entries of an operand share a scale
    operands    measures an operand, scales it and casts it
    remembered  or, in `fit`, casts it at the last step's scale, by `norms`
    gradients   attaches the gradient, in a form that survives TensorFlow's transformations
    summary     records the product for `autocast_summary`

`recompute`, `reuse` and `pooling` keep XLA from storing float32 tensors.

A model with 16-bit weights passes `widening` first. `storage` then looks after its weights,
`stored_products` takes the place of `products` for them, and `adapters` keeps LoRA apart.
"""
