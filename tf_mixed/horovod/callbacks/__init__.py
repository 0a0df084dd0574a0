"""Horovod's Keras callbacks, with their names, arguments and defaults."""

from tf_mixed.horovod.callbacks.broadcast import BroadcastGlobalVariablesCallback
from tf_mixed.horovod.callbacks.learning_rate import (
    LearningRateScheduleCallback,
    LearningRateWarmupCallback,
)
from tf_mixed.horovod.callbacks.metrics import BestModelCheckpoint, MetricAverageCallback

__all__ = [
    "BestModelCheckpoint",
    "BroadcastGlobalVariablesCallback",
    "LearningRateScheduleCallback",
    "LearningRateWarmupCallback",
    "MetricAverageCallback",
]
