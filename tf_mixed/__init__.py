"""Safe float16 training for TensorFlow and Keras 3.

The names listed here and in `tf_mixed.horovod` are the public interface. All else may change.
"""

from tf_mixed import environment as _environment  # noqa: F401  (first: it checks Keras)
from tf_mixed.finite import all_finite
from tf_mixed.optimizers.adaptive import AdaptiveLossScaleOptimizer
from tf_mixed.optimizers.dynamic import DynamicLossScaleOptimizer
from tf_mixed.optimizers.fixed import FixedLossScaleOptimizer

__version__ = "0.1.0"

__all__ = [
    "AdaptiveLossScaleOptimizer",
    "DynamicLossScaleOptimizer",
    "FixedLossScaleOptimizer",
    "all_finite",
]
