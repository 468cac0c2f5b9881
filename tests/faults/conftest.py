import pytest


@pytest.fixture(params=[None, 2], ids=["isolated", "packed"])
def setup(request, context):
    """Every start method, with one env per worker and with two."""
    return {"context": context, "num_workers": request.param}
