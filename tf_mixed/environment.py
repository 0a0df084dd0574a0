"""Refuses, at import, a Keras that the package cannot work with, and warns of an untested one."""

import os
import warnings

from packaging.version import Version

OLDEST_KERAS = (3, 12)  # before it, Keras's wrapper accepts a `clipnorm` and clips nothing
NEWEST_TESTED = {"Keras": (3, 16), "TensorFlow": (2, 22)}

_BACKEND_FIX = (
    "Set the environment variable KERAS_BACKEND=tensorflow before Keras is first imported."
)


def require_keras_3_on_tensorflow() -> None:
    # Check the variable first: importing Keras for a backend that is not installed fails obscurely.
    _require_tensorflow(os.environ.get("KERAS_BACKEND") or "tensorflow")
    import keras

    if Version(keras.__version__).release < OLDEST_KERAS:
        raise ImportError(
            f"tf_mixed needs Keras {_text(OLDEST_KERAS)} or later, but Keras {keras.__version__} "
            "is installed. Run `pip install --upgrade tensorflow keras`."
        )
    _require_tensorflow(keras.backend.backend())
    if os.environ.get("TF_USE_LEGACY_KERAS", "").lower() in ("1", "true"):
        raise ImportError(
            "tf_mixed needs Keras 3, but TF_USE_LEGACY_KERAS makes `tf.keras` Keras 2. "
            "Unset that environment variable."
        )


def _require_tensorflow(backend: str) -> None:
    if backend != "tensorflow":
        raise ImportError(
            f"tf_mixed needs Keras's TensorFlow backend, but the backend is {backend!r}. "
            + _BACKEND_FIX
        )


def warn_of_untested_versions() -> None:
    import keras
    import tensorflow as tf

    installed = {"Keras": keras.__version__, "TensorFlow": tf.__version__}
    newer = [name for name, v in installed.items() if Version(v).release[:2] > NEWEST_TESTED[name]]
    if newer:
        found = " and ".join(f"{name} {installed[name]}" for name in newer)
        pins = " ".join(f"'{name.lower()}=={_text(NEWEST_TESTED[name])}.*'" for name in newer)
        warnings.warn(
            f"tf_mixed was not tested with {found}, and relies on internals that may have changed. "
            f"Upgrade tf-mixed, or run `pip install {pins}`.",
            stacklevel=2,
        )


def _text(version: tuple[int, int]) -> str:
    return ".".join(map(str, version))


require_keras_3_on_tensorflow()
warn_of_untested_versions()
