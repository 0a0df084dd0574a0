"""What the tutorials and notebooks share. Copy it with them: it is not part of `tf_mixed`."""
