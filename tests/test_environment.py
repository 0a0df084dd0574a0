import json

from tests.tools import run_python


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
    assert "needs Keras 3, but Keras 2.15.0" in run_python("-c", code).stderr
