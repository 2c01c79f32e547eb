"""Laws plus the layout search: what to train, for how long, at what price."""
