"""Measures a designed sample of single-GPU jobs into run rows. See docs/engine.md."""
