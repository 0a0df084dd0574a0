import pytest

from tf_mixed.optimizers.per_layer.backward import casts


@pytest.fixture(autouse=True)
def sites_as_on_a_gpu(monkeypatch):
    """The tests in other folders run the form for a CPU."""
    monkeypatch.setattr(casts, "_stores_wide", lambda: False)
