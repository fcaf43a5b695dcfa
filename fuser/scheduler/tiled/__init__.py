"""The automatic schedule of a fusion around tensor-core products.

`structure` finds the part that each dimension plays, `choice` decides on a `recipe`, and `steps`
turns the recipe into calls of primitives.
"""

from fuser.scheduler.tiled.choice import candidates, choose
from fuser.scheduler.tiled.recipe import Tiled
from fuser.scheduler.tiled.steps import apply

__all__ = ["Tiled", "apply", "candidates", "choose"]
