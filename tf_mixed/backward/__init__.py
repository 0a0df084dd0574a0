"""The backward pass, emitted a second time with a power-of-two scale per tensor.

The user's tape builds the ordinary backward pass as graph ops. `seeds` marks where it starts,
`trace` reads it, `plan` decides where scales change, and `emit` writes the scaled copy. Nothing
uses the original after that, so TensorFlow prunes it.
"""
