"""What the tests on a GPU share."""

import pytest
import torch
from transformers import TrainerCallback

needs_one_gpu = pytest.mark.skipif(
    torch.cuda.device_count() != 1, reason="needs exactly one visible GPU (CUDA_VISIBLE_DEVICES=0)"
)

PRECISIONS = {name: {"use_cpu": False, name: True} for name in ("bf16", "fp16")} | {
    "fp32": {"use_cpu": False}
}
every_precision = pytest.mark.parametrize("precision", PRECISIONS)


class CountWaits(TrainerCallback):
    """Counts the waits for the device from step 18 to step 30, where no probe and no log is due."""

    def __init__(self, caught):
        self.caught, self.waits = caught, None

    def on_step_begin(self, args, state, control, **kwargs):
        if state.global_step == 17:
            self.caught.clear()
            torch.cuda.set_sync_debug_mode("warn")
        if state.global_step == 30:
            torch.cuda.set_sync_debug_mode("default")
            self.waits = sum("called a synchronizing" in str(warning.message) for warning in self.caught)
