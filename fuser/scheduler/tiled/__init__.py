"""The automatic schedule of a fusion around tensor-core products.

`structure` finds the part that each dimension plays, `choice` lists the recipes that fit, `work`
counts what each would do, and `steps` turns one into calls of primitives.
"""

from fuser.scheduler.tiled.choice import orientations_of
from fuser.scheduler.tiled.recipe import Tiled
from fuser.scheduler.tiled.steps import apply
from fuser.scheduler.tiled.tiling import levels_of

__all__ = ["Tiled", "apply", "levels_of", "orientations_of"]
