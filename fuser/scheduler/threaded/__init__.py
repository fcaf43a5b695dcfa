"""The automatic schedule of pointwise operations, reductions and normalisations.

`frames` finds the dimensions that all tensors lie along, `choice` deals them out to threads and
counts the work, and `steps` turns that recipe into calls of primitives.
"""

from fuser.scheduler.threaded.choice import recipes_of
from fuser.scheduler.threaded.steps import Threaded

__all__ = ["Threaded", "recipes_of"]
