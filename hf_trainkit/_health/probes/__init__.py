"""Probes: checks that need the live model, its optimizer, a batch or the data."""
