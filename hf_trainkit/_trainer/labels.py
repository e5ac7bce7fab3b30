"""The label on which transformers puts no loss."""

IGNORED = -100
