"""The models and tasks that are measured. The tests use them too."""
