"""Runs a model beside float32, and leaves it as it was: batches, objectives, runs and errors."""
