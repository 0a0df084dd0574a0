"""All that the package does to Keras's `fit`. It knows no optimizer and no callback of ours.

hooks      how a feature attaches to it
runner     stands in for `model.train_function`, and runs the steps for its clients
guards     shows a feature a batch before the model runs on it, also in `evaluate` and `predict`
rollback   restores what a skipped step wrote
split      moves the end of a compiled step out of XLA, for a collective
stages     compiles the part before the split as several programs
"""
