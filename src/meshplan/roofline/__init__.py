"""Closed-form communication rooflines. Each formula is declared once, and is both computed and shown."""
