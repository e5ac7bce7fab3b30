"""`hf-trainkit demo`: `finetune` on a small model and bundled dialogues."""

import argparse
from pathlib import Path

DIALOGUES = Path(__file__).with_name("demo_dialogues.jsonl")
_FLAGS = ["--model", "distilbert/distilgpt2", "--num_train_epochs", "2"]


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="hf-trainkit demo",
        description="Train distilgpt2 on a few bundled, model-written everyday dialogues.",
        epilog="It also takes the flags of `hf-trainkit finetune`.",
        allow_abbrev=False,
    )
    parser.add_argument(
        "--output_dir", default="demo-bot", metavar="DIR", help="where the bot goes (default: %(default)s)"
    )
    return parser


def main(argv: list[str]) -> int:
    parser = build_parser()
    options, others = parser.parse_known_args(argv)
    from hf_trainkit._cli import finetune
    from hf_trainkit._finetune.folder import FinishedBotError
    from hf_trainkit._trainer.ranks import is_main_process

    if is_main_process():
        print("A demo on bundled, model-written dialogues. For your own chats, see `hf-trainkit finetune`.\n")
    try:
        return finetune.main([str(DIALOGUES), "--output_dir", options.output_dir, *_FLAGS, *others])
    except FinishedBotError as error:
        if argv:
            raise
        print(error)  # The bare command was simply run again.
        return 0
