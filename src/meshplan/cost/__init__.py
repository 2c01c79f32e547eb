"""The physical model: a pure function from arrays of jobs to seconds and bytes."""
