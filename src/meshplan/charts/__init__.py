"""Results as figures, shared by reports, notebooks and the explorer."""
