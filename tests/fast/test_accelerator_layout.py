"""What a GPU would run, run on a CPU: its results, and what can be counted about its speed."""

import random
from functools import partial

import pytest
import torch
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import masking_utils

from hf_trainkit import PaddingFreeCallback
from hf_trainkit._fast import cpu_kernels, head, route
from hf_trainkit._fast.packing import bucket, plan_packing
from hf_trainkit._trainer.hooks import Hooks
from hf_trainkit._trainer.host_copies import on_host
from tests.support.architectures import (
    VOCABULARY,
    assert_same_training,
    skipped,
    tiny,
    trainer_for,
    with_lora,
)


@pytest.fixture(autouse=True)
def _as_on_an_accelerator(monkeypatch):
    monkeypatch.setattr(route, "is_accelerator", lambda device: True)
    monkeypatch.setattr(route, "_LEAST_SAVING_PER_BLOCK", 1)
    monkeypatch.setattr(cpu_kernels, "apply_to", lambda tensor: False)
    monkeypatch.setattr(head, "_LOGITS_PER_CHUNK", 1)


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})
        tensors = [leaf for leaf in tree_leaves((args, result)) if isinstance(leaf, torch.Tensor)]
        self.seen.append((operation.overloadpacket.__name__, [(t.shape, t.dtype) for t in tensors]))
        return result


@pytest.mark.slow
@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize(
    ("build", "task"),
    [
        (partial(tiny, "gpt2"), "causal"),
        (lambda: with_lora(tiny("mistral"), tokens=None), "causal"),
        (partial(tiny, "bloom"), "causal"),
        (partial(tiny, "bert", "tokens"), "tokens"),
    ],
    ids=["gpt2", "mistral with lora", "bloom", "bert"],
)
def test_it_is_exact(tmp_path, build, task, side):
    trainer = assert_same_training(tmp_path, build, task, side=side, width=60, per_device_train_batch_size=8)
    assert skipped(trainer)[0] > 0.3


def test_an_epoch_of_dialogues_has_few_shapes_and_little_filling():
    rng, shapes, real, computed = random.Random(0), set(), 0, 0
    for _ in range(125):
        lengths = torch.tensor([min(round(rng.lognormvariate(5.5, 0.4)), 512) for _ in range(32)])
        packing = plan_packing(
            torch.arange(lengths.max()) < lengths[:, None], 768, torch.device("cpu"), bucket
        )
        shapes.add((len(packing.places), packing.grids[0].columns.shape))
        real, computed = real + lengths.sum(), computed + len(packing.places)
    assert len({grid for _, grid in shapes}) <= 2
    assert len({tokens for tokens, _ in shapes}) <= 6
    assert computed < 1.07 * real
    assert len({bucket(count) for count in range(2049, 4097)}) == 8


def test_the_heads_products_are_aligned_and_its_logits_are_never_whole(tmp_path):
    trainer = trainer_for(tmp_path, tiny("llama"), fast=True, bf16=True, per_device_train_batch_size=32)
    trainer.train()
    with Operations() as operations:
        trainer.training_step(trainer.model, next(iter(trainer.get_train_dataloader())))
    aligned = 128
    products = [[shape for shape, _ in tensors] for name, tensors in operations.seen if name == "mm"]
    in_the_head = [shapes for shapes in products if any(aligned in shape for shape in shapes)]
    assert len(in_the_head) >= 3 * 4  # three products for each of several chunks
    assert all(size % 32 == 0 for shapes in in_the_head for shape in shapes for size in shape)
    # Only the few logits for the health check have the model's own vocabulary.
    assert [shapes[-1] for shapes in products if any(VOCABULARY in shape for shape in shapes)] == [(16, 99)]
    tensors = [tensor for _, tensors in operations.seen for tensor in tensors]
    logits = [
        shape for shape, dtype in tensors if shape[-1:] in ((aligned,), (99,)) and dtype == torch.float32
    ]
    assert max(shape[:-1].numel() for shape in logits) == 64


@pytest.mark.parametrize("trains_head", [False, True])
def test_the_chunked_loss_has_the_stock_value_and_gradients(trains_head):
    torch.manual_seed(0)
    hidden, weight = torch.randn(150, 8, requires_grad=True), torch.randn(70, 8, requires_grad=trains_head)
    targets = torch.randint(70, (150,)).where(torch.rand(150) < 0.8, -100)
    ours = head.ChunkedLoss.apply(hidden, weight, targets, True)
    stock = functional.cross_entropy(hidden @ weight.T, targets, reduction="sum")
    gradients = [torch.autograd.grad(loss / 7, [hidden, weight][: 1 + trains_head]) for loss in (ours, stock)]
    torch.testing.assert_close((ours, gradients[0]), (stock, gradients[1]))


@pytest.mark.parametrize(("kind", "task"), [("gpt2", "causal"), ("bert", "rows")])
def test_a_step_reads_nothing_back_from_the_device(tmp_path, monkeypatch, kind, task):
    """A tensor on the meta device has no values, so every call that would wait for a GPU raises there."""
    trainer = trainer_for(tmp_path, tiny(kind, task), task, fast=True, width=60)
    trainer.train()
    meta, found = torch.device("meta"), Hooks.of(trainer).notes[PaddingFreeCallback].route
    found.device, loader = meta, trainer.get_train_dataloader()
    trainer.model.to(meta)
    loader.device = meta
    monkeypatch.setattr(type(trainer.accelerator), "device", meta)
    batches = iter(loader)
    next(batches)  # Accelerate says which loader is at work only once it has begun.
    (batch,), _ = trainer.get_batch_samples(batches, 1, meta)
    assert batch["input_ids"].is_meta
    # transformers itself asks once whether the mask is all ones, as it does on the padded path.
    asked = []

    def answer(mask, *args, _all=torch.all, **options):
        return _all(mask, *args, **options) if args or options else asked.append(mask) or task == "causal"

    for owner, name in ((torch, "all"), (torch.Tensor, "all"), (masking_utils, "fast_all")):
        monkeypatch.setattr(owner, name, answer, raising=False)
    fast = found.plan(batch)
    fast.run(trainer.model).loss.backward()
    assert fast.positions < batch["input_ids"].numel()
    assert len(asked) <= 1
    batch["attention_mask"][:, 0] = 0
    with pytest.raises(NotImplementedError):
        on_host(batch["attention_mask"])


def test_a_small_saving_is_not_worth_more_launches(tmp_path, monkeypatch):
    monkeypatch.setattr(route, "_LEAST_SAVING_PER_BLOCK", 6e9)
    assert skipped(assert_same_training(tmp_path, partial(tiny, "bert", "rows"), "rows", tolerance=0)) == (
        0,
        0,
    )
