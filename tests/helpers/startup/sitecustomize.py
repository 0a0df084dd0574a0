"""Spares a process the garbage collector's futile work. `tools.run` has Python import it first.

Importing TensorFlow and tracing create millions of long-lived objects. The collector would scan
them again and again, and once more at exit: for a third of the time that a short process takes.
"""

import atexit
import gc

gc.set_threshold(1_000_000)
atexit.register(gc.freeze)
