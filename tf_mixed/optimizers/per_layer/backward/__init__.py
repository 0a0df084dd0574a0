"""The backward pass, emitted a second time so that float16 loses nothing.

The user's tape builds the ordinary backward pass as graph ops. `seeds` marks where it starts,
`trace` reads it, `plan` decides where gradients are float16, and `emit` writes the copy, with
`blocks` for loops and conditionals. `observe` sums up what the copy measured. Nothing uses the
original after that, so TensorFlow prunes it.

A gradient in the copy has one of two forms:

    wide     float32, with the value that the tape meant: the true gradient times the outer scale
    narrow   float16, times a further power of two

Products take narrow gradients, and all other arithmetic takes wide ones. A *site* is a place
where a wide gradient gets its power of two and becomes narrow.
"""
