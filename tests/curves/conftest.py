import gc


def pytest_collection_finish():
    """Each Trainer.train() collects garbage, which takes 0.3 s if it has to walk every imported module."""
    gc.freeze()
