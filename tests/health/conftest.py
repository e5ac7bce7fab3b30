import gc

import pytest


@pytest.fixture(autouse=True, scope="module")
def _quick_collections():
    """Every train() starts with gc.collect(), which takes longer to walk the libraries than these runs take."""
    gc.freeze()
    yield
    gc.unfreeze()
