import gc

import pytest


@pytest.fixture(autouse=True, scope="module")
def _quick_collections():
    """Each train() calls gc.collect(), which takes longer to walk the libraries than these runs take."""
    gc.freeze()
    yield
    gc.unfreeze()
