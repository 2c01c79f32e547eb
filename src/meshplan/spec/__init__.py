"""Frozen, validated values. Knows nothing of files or costs."""
