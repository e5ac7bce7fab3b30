"""The parts of `hf-trainkit finetune`. `run` puts them together."""
