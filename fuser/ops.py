"""The operations that define a fusion. docs/operations.md describes them."""

from fuser.language import torchlike as _torchlike  # noqa: F401  (gives tensors torch's methods)
from fuser.language.ops import *  # noqa: F403
from fuser.language.ops import __all__ as __all__
