"""Decide what transformer to train, and how to spread it over a cluster.

The names in `__all__` are the Python API. Everything else is internal.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from meshplan.api import (
        calibrate,
        diagnose,
        estimate,
        estimate_many,
        export_job,
        fit_law,
        load_hardware,
        load_job,
        load_model,
        plan,
        plan_budget,
        rooflines,
        training_run,
    )
    from meshplan.budget.result import Budget
    from meshplan.cost.calendar import TrainingRun
    from meshplan.diagnosis.result import Diagnosis
    from meshplan.estimator.result import Estimate
    from meshplan.laws.result import Fit
    from meshplan.roofline.analysis import Roofline
    from meshplan.search.request import Plan, Ranking
    from meshplan.spec.hardware import Hardware
    from meshplan.spec.job import Job
    from meshplan.spec.model import Model
    from meshplan.spec.profile import Profile

from meshplan.errors import InputError, NoAnswerError

__version__ = "0.1.0"
__all__ = [
    "Budget",
    "Diagnosis",
    "Estimate",
    "Fit",
    "Hardware",
    "InputError",
    "Job",
    "Model",
    "NoAnswerError",
    "Plan",
    "Profile",
    "Ranking",
    "Roofline",
    "TrainingRun",
    "calibrate",
    "diagnose",
    "estimate",
    "estimate_many",
    "export_job",
    "fit_law",
    "load_hardware",
    "load_job",
    "load_model",
    "plan",
    "plan_budget",
    "rooflines",
    "training_run",
]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        """The API is imported on first use, so that the command line starts quickly."""
        if name not in __all__:
            raise AttributeError(f"module 'meshplan' has no attribute {name!r}")
        return getattr(import_module("meshplan.api"), name)

    def __dir__() -> list[str]:
        return __all__
