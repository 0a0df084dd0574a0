import json

import keras
import pytest
import tensorflow as tf

from tests.helpers.tools import run_python
from tf_mixed import environment


def test_import_brings_in_neither_horovod_nor_matplotlib():
    # Keras imports matplotlib itself where it can, so it is made unavailable instead.
    code = "import sys; sys.modules.update(matplotlib=None, horovod=None); import tf_mixed"
    result = run_python("-c", f"{code}; import tf_mixed.horovod")
    assert "tf-mixed install-horovod" in result.stderr.splitlines()[-1]


def test_another_backend_in_the_environment():
    error = run_python("-c", "import tf_mixed", KERAS_BACKEND="torch").stderr.splitlines()[-1]
    assert "ImportError" in error and "KERAS_BACKEND=tensorflow" in error


def test_another_backend_in_the_settings_file(tmp_path):
    (tmp_path / "keras.json").write_text(json.dumps({"backend": "jax"}))
    result = run_python("-c", "import tf_mixed", KERAS_HOME=str(tmp_path), KERAS_BACKEND="")
    assert "the backend is 'jax'" in result.stderr


def test_keras_2(tmp_path):
    (tmp_path / "keras.py").write_text("__version__ = '2.15.0'")
    code = f"import sys; sys.path.insert(0, {str(tmp_path)!r}); import tf_mixed"
    assert "needs Keras 3.12 or later, but Keras 2.15.0" in run_python("-c", code).stderr


def test_keras_3_11_is_refused(monkeypatch):
    monkeypatch.setattr(keras, "__version__", "3.11.3")
    with pytest.raises(ImportError, match=r"Keras 3\.12 or later, but Keras 3\.11\.3"):
        environment.require_keras_3_on_tensorflow()


def test_only_versions_after_the_tested_ones_are_warned_of(monkeypatch):
    monkeypatch.setattr(keras, "__version__", "3.16.9")
    environment.warn_of_untested_versions()
    monkeypatch.setattr(keras, "__version__", "3.100.0.dev20270101")
    monkeypatch.setattr(tf, "__version__", "2.23.0-rc1")
    with pytest.warns(UserWarning, match=r"3\.100.* and TensorFlow 2\.23.*keras==3\.16") as caught:
        environment.warn_of_untested_versions()
    assert len(caught) == 1
