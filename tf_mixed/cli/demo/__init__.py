"""`tf-mixed demo`: float32, stock Keras and tf_mixed side by side."""
