"""fuser against its peers: `python -m fuser bench`. `race` times any calls the same way."""

from fuser.benchmark.timing import race

__all__ = ["race"]
