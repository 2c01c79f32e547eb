"""Estimates for people to read: the cost model's figures, with intervals, similar runs and notes."""
