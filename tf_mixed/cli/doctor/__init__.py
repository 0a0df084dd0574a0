"""`tf-mixed doctor`: tries the package on the user's own hardware."""
