"""Scaling laws: what they predict, and fitting them to runs."""
