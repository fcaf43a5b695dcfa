"""Targets and their instructions, as data."""
