"""Store what a release writes: `python make.py NAME` in this folder, with that release installed.

The oldest supported transformers should be installed too, so that every supported one can load the result.
"""

import contextlib
import json
import os
import sys
from pathlib import Path

import hf_trainkit as kit
from hf_trainkit._cli.main import main
from tests.support.curves import At, Crash, crash
from tests.support.health import AfterStep, poison, run, twisted
from tests.support.tokens import set_up

CHAT = "Ann: Tea at five?\nSam: Yes, <EOL> and cake \U0001f370\n"


def stopped_run(callbacks):
    """A run with a finding, a checkpoint at step 4 and curves up to step 6."""
    scenario = twisted("softmax", max_steps=8, eval_steps=2, save_strategy="steps", save_steps=4, optim="sgd")
    ours = [
        kit.CombinedTensorBoardCallback("run/tb"),
        kit.TrainMetricsCallback(8),
        kit.TrainingHealthCallback(),
    ]
    return scenario("run", [*ours, *callbacks])


if __name__ == "__main__":
    os.mkdir(sys.argv[1])
    os.chdir(sys.argv[1])
    with contextlib.suppress(Crash):
        trainer = stopped_run([At(7, crash)])
        trainer.args.logging_dir = None  # The default holds the machine's name.
        trainer.train()
    for name in ("training_args.bin", "rng_state.pth"):  # Trainer's own pickles suit one version of NumPy.
        Path("run/checkpoint-4", name).unlink()

    callbacks = [kit.CombinedTensorBoardCallback("nan/runs"), AfterStep({2}, poison)]
    trainer = run("nan", callbacks, max_steps=4, eval_strategy="no")
    trainer.args.logging_dir = None
    trainer.train()
    trainer.save_state()

    Path("chat.txt").write_text(CHAT, encoding="utf-8")
    main(["prepare", "chat.txt", "--assistant", "Sam", "-o", "dialogues.jsonl"])
    Path("chat.txt").unlink()
    model, tokenizer = set_up()
    model.save_pretrained("bot")
    tokenizer.save_pretrained("bot")
    rows = kit.encode_dialogues(kit.read_chats("dialogues.jsonl"), tokenizer)
    reply = kit.Chatbot(model, tokenizer, temperature=0, max_new_tokens=6).reply("Tea?")
    Path("expected.json").write_text(json.dumps({"rows": rows.to_list(), "reply": reply}) + "\n")
    _, tokenizer = set_up("default_system_prompt")  # Only transformers 4 needs the guard.
    Path("guarded_template.jinja").write_text(tokenizer.chat_template, encoding="utf-8")
