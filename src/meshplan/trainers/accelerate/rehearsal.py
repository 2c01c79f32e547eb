"""Its export is the script of transformers, and so is its rehearsal."""

from meshplan.trainers.transformers.rehearsal import ENVIRONMENT, PYTHON, REQUIREMENTS

__all__ = ["ENVIRONMENT", "PYTHON", "REQUIREMENTS"]
