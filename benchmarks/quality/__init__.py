"""Gradients and trained models, beside float32 and stock Keras."""
