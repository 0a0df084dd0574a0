"""Images: their readers, and the models that the tutorials train on them."""
