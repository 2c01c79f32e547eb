"""The published runs: scoring, fitting, intervals and calibration."""
