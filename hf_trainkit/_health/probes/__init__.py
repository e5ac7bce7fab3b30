"""Probes: checks that need the live model or its optimizer. Each module is named for the code that it finds.

The names let `catalog.py` list the codes without loading torch.
"""
