"""Shell scripts, read by parsing. Nothing in them is ever run."""
