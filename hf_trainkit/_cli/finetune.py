"""`hf-trainkit finetune`: from chats to a saved bot."""

from hf_trainkit._cli.finetuning.options import build_parser

__all__ = ["build_parser", "main"]


def main(argv: list[str]) -> int:
    options = build_parser().parse_args(argv)
    from hf_trainkit._cli.finetuning.run import finetune

    return finetune(options)
