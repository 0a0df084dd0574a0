"""Safe float16 training for TensorFlow and Keras 3.

The names listed here and in `tf_mixed.horovod` are the public interface. All else may change.
"""

from tf_mixed import environment as _environment  # noqa: F401  (checks Keras, so comes first)

# isort: split
from tf_mixed import sync_batch_norm as _sync_batch_norm  # noqa: F401  (lets Keras load its class)
from tf_mixed.autocasting.api import autocast, autocast_summary
from tf_mixed.autocasting.check.schedule import autocast_check
from tf_mixed.callbacks.monitor import LossScaleMonitor
from tf_mixed.callbacks.overflow_guard import OverflowGuard
from tf_mixed.diagnosis.convert import to_mixed
from tf_mixed.diagnosis.diagnose import diagnose
from tf_mixed.finite import all_finite
from tf_mixed.optimizers import on_demand as _on_demand  # noqa: F401  (lets Keras load its class)
from tf_mixed.optimizers.adaptive import AdaptiveLossScaleOptimizer
from tf_mixed.optimizers.dynamic import DynamicLossScaleOptimizer
from tf_mixed.optimizers.fixed import FixedLossScaleOptimizer

__version__ = "0.2.0"

__all__ = [
    "AdaptiveLossScaleOptimizer",
    "DynamicLossScaleOptimizer",
    "FixedLossScaleOptimizer",
    "LossScaleMonitor",
    "OverflowGuard",
    "all_finite",
    "autocast",
    "autocast_check",
    "autocast_summary",
    "diagnose",
    "to_mixed",
]
