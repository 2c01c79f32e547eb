"""Changing options in the text of a launch file, and nothing else: comments and layout stay."""
