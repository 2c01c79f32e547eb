"""One folder for each trainer: its rules, its presets, and how to read and write its files."""
