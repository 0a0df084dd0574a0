"""Intercepts a float32 product, and runs it and its gradient in 16 bits."""
