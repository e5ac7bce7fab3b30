import random
import signal
from array import array
from types import SimpleNamespace

import datasets
import torch
from transformers import LlamaConfig, LlamaForCausalLM

from hf_trainkit._data import snapshot
from hf_trainkit._data.untouched import untouched, untouched_model
from tests.support.trainers import classifier_trainer

CPU = torch.device("cpu")


def test_a_flag_that_a_signal_sets_during_a_look_is_kept(tmp_path):
    trainer = classifier_trainer(tmp_path)
    trainer.stop = False
    before = signal.signal(signal.SIGTERM, lambda *_: setattr(trainer, "stop", True))
    try:
        with untouched_model(trainer):
            signal.raise_signal(signal.SIGTERM)
    finally:
        signal.signal(signal.SIGTERM, before)
    assert trainer.stop


def test_a_dynamic_rotary_embedding_is_put_back_whole(tmp_path):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 10_000.0}
    model = LlamaForCausalLM(
        LlamaConfig(vocab_size=64, max_position_embeddings=8, rope_scaling=rope, **sizes)
    )
    rotary = model.model.rotary_emb
    frequencies = rotary.inv_freq.clone()
    with untouched_model(classifier_trainer(tmp_path, trainer={"model": model})):
        model(torch.arange(20)[None])
        assert rotary.max_seq_len_cached == 20
    assert rotary.max_seq_len_cached == 8
    assert rotary.inv_freq.equal(frequencies)


def test_a_librarys_own_generator_and_an_array_are_put_back():
    draw, offsets = datasets.fingerprint.generate_random_fingerprint, array("q", [1])
    with untouched(draw, offsets, device=CPU):
        first = draw()
        offsets.append(2)
    assert (draw(), offsets.tolist()) == (first, [1])


def test_however_many_rows_there_are_the_work_is_bounded_and_deep_state_is_found(monkeypatch):
    monkeypatch.setattr(snapshot, "_MOST_OBJECTS", 500)
    rng = random.Random(0)
    shards = [[{"ids": [1]} for _ in range(100)] for _ in range(100)]
    saved = snapshot.Snapshot()
    saved.add([SimpleNamespace(shards=shards, steps=[SimpleNamespace(inner=[{"rng": rng}])])])
    first = rng.random()
    saved.restore()
    assert rng.random() == first
    assert len(saved._seen) <= 500
