"""Frozen weights that stay in 16 bits or quantized, in a model that computes in float32."""
