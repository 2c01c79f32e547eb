"""Really run or rehearse a job on PyTorch. `support` and `shrink` import without it; the rest need it."""
