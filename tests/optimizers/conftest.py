import pytest

from tests import tools


@pytest.fixture(params=list(tools.WRAPPERS))
def wrapper(request):
    return tools.WRAPPERS[request.param]


@pytest.fixture(params=["eager", "graph", "xla"])
def mode(request):
    return request.param
