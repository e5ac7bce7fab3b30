"""PaddingFreeCallback where only a GPU can show it. Nothing here downloads."""

import warnings
from functools import partial

import pytest

from hf_trainkit._fast import route
from tests.support.architectures import assert_same_training, skipped, tiny, trainer_for, with_lora
from tests.support.gpu import PRECISIONS, CountWaits, every_precision, needs_one_gpu

pytestmark = needs_one_gpu
MODELS = {
    "gpt2": (partial(tiny, "gpt2"), "causal"),
    "llama with lora": (lambda: with_lora(tiny("llama")), "causal"),
    "bloom": (partial(tiny, "bloom"), "causal"),
    "bert": (partial(tiny, "bert", "rows"), "rows"),
}


@pytest.fixture(autouse=True)
def _tiny_models_are_worth_it(monkeypatch):
    monkeypatch.setattr(route, "_LEAST_SAVING_PER_BLOCK", 1)


@every_precision
@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize(
    "arguments",
    [{}, {"side": "left", "gradient_accumulation_steps": 3, "gradient_checkpointing": True}],
    ids=str,
)
def test_it_gives_the_padded_paths_losses_and_weights(tmp_path, precision, name, arguments):
    tolerance = 2e-5 if precision == "fp32" else 4e-3
    sizes = {"width": 60, "per_device_train_batch_size": 8, "max_steps": 8}
    trainer = assert_same_training(
        tmp_path, *MODELS[name], tolerance, **arguments | sizes | PRECISIONS[precision]
    )
    assert trainer.model.device.type == "cuda"
    assert skipped(trainer)[0] > 0.3


@pytest.mark.parametrize("name", ["gpt2", "bert"])
def test_an_ordinary_step_adds_no_wait_for_the_device(tmp_path, name):
    def waits(fast):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            counter, (build, task) = CountWaits(caught), MODELS[name]
            quiet = {"logging_steps": 100, "max_steps": 31, "per_device_train_batch_size": 1, "width": 60}
            parts = {"callbacks": [counter]}
            trainer_for(tmp_path, build(), task, fast=fast, parts=parts, **quiet | PRECISIONS["bf16"]).train()
        return counter.waits

    assert 0 < waits(True) <= waits(False)
