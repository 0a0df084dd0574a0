"""What per-layer scales, `autocast` and `fit/` all know about TensorFlow's ops and graphs."""
