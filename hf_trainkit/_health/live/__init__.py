"""What the callback knows and measures of a run that is under way."""
