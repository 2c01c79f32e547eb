"""The explorer: a local server and its page."""
