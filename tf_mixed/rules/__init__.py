"""Scale rules: pure functions of a state and an observation. They know nothing of Keras."""
