"""Functions from kernel IR to kernel IR. lower.py has their order."""
