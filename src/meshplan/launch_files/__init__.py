"""What all trainers' files have in common: shell scripts, launchers, options and model shapes."""
