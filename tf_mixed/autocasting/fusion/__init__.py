"""Has XLA fuse the ops around the products, and store no float32 tensor. No value changes."""
