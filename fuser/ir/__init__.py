"""Fusions, tensors, axes, operations, the schedule primitives and integer expressions."""
