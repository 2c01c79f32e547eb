"""Enumerate legal layouts, price them, rank them and give reasons."""
