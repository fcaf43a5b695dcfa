"""A tensor's loops in a few characters: `4:X / r2 b8 32:x 8:v`.

`r` is a reduction, `b` a broadcast, `/` the inline position and `?` an extent that the call
decides. x, y, z are thread indices, X, Y, Z block indices, v is Vectorize and m is Mma.
"""

from fuser import ParallelType
from fuser.language.handles import node_of

_SUFFIXES = {
    ParallelType.Serial: "",
    ParallelType.Vectorize: ":v",
    ParallelType.Mma: ":m",
    **{ParallelType[f"TID{name}"]: f":{name}" for name in "xyz"},
    **{ParallelType[f"BID{name}"]: f":{name.upper()}" for name in "xyz"},
}


def loops(tensor):
    words = []
    for axis in map(tensor.axis, range(len(tensor.axes))):
        kind = "r" if axis.is_reduction else "b" if axis.is_broadcast else ""
        words.append(f"{kind}{axis.extent or '?'}{_SUFFIXES[axis.parallel_type]}")
    if node_of(tensor).position:
        words.insert(node_of(tensor).position, "/")
    return " ".join(words)
