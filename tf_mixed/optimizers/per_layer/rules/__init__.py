"""How each layer's scale moves: pure functions of a state and an observation, without Keras."""
