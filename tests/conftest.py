import gc
import os
from collections import Counter

# Set before the libraries are imported, and inherited by every process that a test starts.
os.environ.update(
    WANDB_MODE="offline",
    WANDB_ERROR_REPORTING="false",
    WANDB_SILENT="true",
    HF_HUB_DISABLE_TELEMETRY="1",
    TOKENIZERS_PARALLELISM="false",
    OMP_NUM_THREADS="1",
    MPLBACKEND="agg",
)
os.environ.pop("TENSORBOARD_LOGGING_DIR", None)

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=50,
    suppress_health_check=[HealthCheck.too_slow, HealthCheck.function_scoped_fixture],
)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    """Files go to the workers in this order, and a long one at the end would leave the other idle."""
    slow = Counter(item.path for item in items if item.get_closest_marker("slow"))
    items.sort(key=lambda item: -slow[item.path])


@pytest.fixture(autouse=True)
def _quick_collections():
    """Each Trainer.train() collects garbage, which takes 0.3 s if it has to walk every imported module."""
    gc.freeze()
    yield
    gc.collect()


@pytest.fixture(autouse=True)
def _wandb_stays_in_tmp_path(tmp_path, monkeypatch):
    for name in ("WANDB_DIR", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path))


@pytest.fixture(autouse=True)
def _precision_ends_with_its_test():
    """transformers 4 keeps `bf16=True` in the environment, where the next Trainer finds it."""
    yield
    os.environ.pop("ACCELERATE_MIXED_PRECISION", None)
