"""Programs that wrap the Trainer under keys of their own. Each is a table onto the reader in ../read.py."""

from meshplan.launch_files.config_format import ConfigFormat

FORMATS: tuple[ConfigFormat, ...] = ()
