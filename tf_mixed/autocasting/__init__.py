"""`autocast`: the products of a float32 model in float16, and all else as it was.

A product is a matrix multiplication or a convolution. *Narrow* means float16, and *wide* float32.
`api.py` has the function itself. One product passes through these modules:

    marking                 gives each layer a `LayerSetting`, and wraps its `call`
    products/calls          intercepts TensorFlow's function for the op
    handling                is told of the product, and runs it as decided
    decisions, payoff       choose its type. The choice is one `Decision`, which `summary` prints
    products/multiplying    runs it in `multiply`. The backward pass enters at `_gradients`
    products/slices         chooses which entries of an operand share a scale
    products/operands       measures an operand, scales it and casts it
    products/fallback       has it run in float32 if its data are too far apart
    gradients               attaches the gradient, in a form that survives transformations

    fusion/     has XLA compile the ops around a product, and store no float32 tensor
    weights/    frozen weights in 16 bits, and quantized ones
    delayed/    in `fit`, narrows operands at scales from earlier steps
    rerunning   in `evaluate` and `predict`, falls back for a whole batch
    check/      compares the model with float32
"""
