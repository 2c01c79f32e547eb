"""Users' files to specs."""
