"""Checks of the settings and the first batches: functions over plain evidence, which need no torch."""
