"""What torch's operations mean in a fusion: one table, for users' functions, mods and the backend.

table       how an entry is called, and which type its result shows
pointwise, reductions, shapes, indexing, products, factories, layers       the entries
tracing     `as_torch`, inside which a function writes a fusion as if it ran on torch's tensors
"""

from fuser.language.torchlike import (  # noqa: F401  (each adds its entries)
    factories,
    indexing,
    layers,
    pointwise,
    products,
    reductions,
    shapes,
)
from fuser.language.torchlike.tracing import as_torch
from fuser.language.translations import ENTRIES

__all__ = ["ENTRIES", "as_torch"]
