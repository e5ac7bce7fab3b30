"""What a GPU would run, run on a CPU: its results, and what can be counted about its speed."""

import random
from functools import partial

import pytest
import torch
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import masking_utils

from hf_trainkit._fast import heads
from hf_trainkit._fast.packing import attention_width, plan_attention
from hf_trainkit._trainer.host_copies import on_host
from tests.support.architectures import (
    VOCABULARY,
    assert_same_training,
    collate,
    run_of,
    skipped,
    tiny,
    trainer_for,
    with_lora,
)
from tests.support.gpu import as_on_an_accelerator


@pytest.fixture(autouse=True)
def _as_on_an_accelerator(monkeypatch):
    as_on_an_accelerator(monkeypatch)
    monkeypatch.setattr(heads, "_LOGITS_PER_CHUNK", 1)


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
@pytest.mark.parametrize(
    ("side", "flash"), [("right", False), ("right", True), ("left", False), ("left", True)]
)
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
def test_it_is_exact(tmp_path, monkeypatch, build, task, side, flash):
    as_on_an_accelerator(monkeypatch, flash=flash)
    trainer = assert_same_training(tmp_path, build, task, side=side, width=60, per_device_train_batch_size=8)
    assert skipped(trainer)[0] > 0.3


def test_an_epoch_of_dialogues_meets_few_widths_and_none_at_which_cudnn_fails():
    rng, widths = random.Random(0), set()
    for _ in range(125):
        lengths = torch.tensor([min(round(rng.lognormvariate(5.5, 0.4)), 512) for _ in range(32)])
        packing = plan_attention(
            torch.arange(lengths.max()) < lengths[:, None], None, 768, torch.device("cpu"), True
        )
        widths.add(packing.grids[0].keys.shape)
        assert len(packing.places) == lengths.sum()
    assert len(widths) <= 2
    assert all(
        longest <= attention_width(longest) and attention_width(longest) % 128 != 64
        for longest in range(1, 999)
    )


@pytest.mark.parametrize("shortest", [120, 100, 72, 60, 20], ids="rows from {} of 128 tokens".format)
@pytest.mark.parametrize(
    ("build", "share_at_best"),
    [
        (partial(tiny, "bert", "rows"), 0.9),
        (partial(tiny, "llama", "rows"), 0.9),
        (partial(tiny, "llama", "rows", attn_implementation="eager"), 0.96),  # Its attention stays padded.
    ],
    ids=["bert", "llama", "the linear route"],
)
def test_it_never_holds_more_than_the_padded_path(tmp_path, build, share_at_best, shortest):
    rng = random.Random(0)
    lengths = torch.linspace(shortest, 128, 8).int().tolist()
    rows = [{"input_ids": rng.choices(range(3, VOCABULARY), k=length), "labels": 1} for length in lengths]

    def held(fast):
        trainer, sizes = trainer_for(tmp_path, build(max_position_embeddings=128), "rows", fast=fast), {}
        trainer.train()

        def note(tensor):
            sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            trainer.training_step(trainer.model, collate(rows))
        return sum(sizes.values())

    assert held(True) <= held(False) * (share_at_best if shortest == 20 else 1)


def test_a_pad_id_past_the_embeddings_is_never_looked_up(tmp_path):
    def build():
        model = tiny("gpt2")
        model.config.pad_token_id = VOCABULARY
        return model

    assert skipped(assert_same_training(tmp_path, build, width=60))[0] > 0.3


def test_an_aligned_head_is_not_copied():
    hidden, weight, targets = torch.randn(9, 16), torch.randn(72, 16), torch.zeros(9, dtype=torch.long)
    with Operations() as operations:
        heads.ChunkedLoss.apply(hidden, weight, targets, True)
    assert {name for name, tensors in operations.seen if tensors and tensors[0][0] == (72, 16)} <= {
        "permute",
        "t",
    }


def test_the_heads_products_are_aligned_and_its_logits_are_never_whole(tmp_path):
    trainer = trainer_for(tmp_path, tiny("llama"), fast=True, bf16=True, per_device_train_batch_size=32)
    trainer.train()
    with Operations() as operations:
        trainer.training_step(trainer.model, next(iter(trainer.get_train_dataloader())))
    aligned = 128
    products = [[shape for shape, _ in tensors] for name, tensors in operations.seen if name == "mm"]
    in_the_head = [shapes for shapes in products if any(aligned in shape for shape in shapes)]
    assert len(in_the_head) >= 3 * 4  # three products for each of several chunks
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
    targets = torch.randint(70, (150,))
    ours = heads.ChunkedLoss.apply(hidden, weight, targets, True)
    stock = functional.cross_entropy(hidden @ weight.T, targets, reduction="sum")
    gradients = [torch.autograd.grad(loss / 7, [hidden, weight][: 1 + trains_head]) for loss in (ours, stock)]
    torch.testing.assert_close((ours, gradients[0]), (stock, gradients[1]))


@pytest.mark.parametrize(("kind", "task"), [("gpt2", "causal"), ("bert", "rows")])
def test_a_step_reads_nothing_back_from_the_device(tmp_path, monkeypatch, kind, task):
    """A tensor on the meta device has no values, so every call that would wait for a GPU raises there."""
    trainer = trainer_for(tmp_path, tiny(kind, task), task, fast=True, width=60)
    trainer.train()
    meta, found = torch.device("meta"), run_of(trainer).engines["model"].route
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
    fast = found.plan(batch, found.positions(batch))
    fast.run(trainer.model).loss.backward()
    assert fast.positions < batch["input_ids"].numel()
    assert len(asked) <= 1
    batch["attention_mask"][:, 0] = 0
    with pytest.raises(NotImplementedError):
        on_host(batch["attention_mask"])


def test_a_small_saving_is_not_worth_the_copies(tmp_path):
    rows = [{"input_ids": [5 + label] * (20 - 2 * label), "labels": label} for label in (0, 1) * 4]
    parts = {"train_dataset": rows, "eval_dataset": rows}
    build = partial(tiny, "bert", "rows")
    assert skipped(assert_same_training(tmp_path, build, "rows", tolerance=0, parts=parts)) == (0, 0)
