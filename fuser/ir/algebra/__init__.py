"""Rewrites of the maths that keep its value."""
