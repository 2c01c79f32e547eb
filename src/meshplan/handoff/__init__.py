"""From a job to a trainer's launch files, and back."""
