"""Jobs to estimates that a person can read: the cost model joined to its evidence."""
