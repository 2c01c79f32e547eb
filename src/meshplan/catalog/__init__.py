"""Presets and fitted constants, each figure with its source."""
