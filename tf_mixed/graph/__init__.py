"""What `backward/`, `casting/` and `fit/` all know about TensorFlow's ops and graphs."""
