"""Refuses, at import, a Keras that the package cannot work with."""

import os

_BACKEND_FIX = (
    "Set the environment variable KERAS_BACKEND=tensorflow before Keras is first imported."
)


def require_keras_3_on_tensorflow() -> None:
    # Asked first, because importing Keras for a backend that is not installed fails obscurely.
    _require_tensorflow(os.environ.get("KERAS_BACKEND") or "tensorflow")
    import keras

    version = getattr(keras, "__version__", "2")
    if int(version.split(".")[0]) < 3:
        raise ImportError(
            f"tf_mixed needs Keras 3, but Keras {version} is installed. "
            "Run `pip install --upgrade tensorflow keras`."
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


require_keras_3_on_tensorflow()
