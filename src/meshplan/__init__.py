"""Decide what transformer to train, and how to spread it over a cluster."""
