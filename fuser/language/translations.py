"""Where a tensor looks up torch's operations, and whether its fusion is being traced.

fuser/language/torchlike fills the table, from operations that are built on tensors.
"""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn

import torch

from fuser.errors import DefinitionError
from fuser.ir.graph.dtypes import HALF_TYPES
from fuser.ir.graph.records import Graph
from fuser.ir.index.expr import Expr
from fuser.language.sizes import Size, sized

_LIBRARIES = frozenset({"torch", "fuser", "numpy", *sys.stdlib_module_names})

ENTRIES: dict[str, Any] = {}  # by torch's name
PROPERTIES = frozenset({"T", "mT", "data", "device", "is_cuda"})  # the entries that are no methods
# The entry behind each of Python's operators, such as __truediv__ and __rtruediv__.
OPERATORS = {
    **{name: name for name in ("add", "sub", "mul", "pow", "matmul", "neg", "abs")},
    **{name: name for name in ("eq", "ne", "lt", "le", "gt", "ge")},
    **{name: f"bitwise_{name}" for name in ("and", "or", "xor")},
    "pos": "positive",
    "truediv": "div",
    "floordiv": "floor_divide",
    "mod": "remainder",
    "invert": "bitwise_not",
    "lshift": "bitwise_left_shift",
    "rshift": "bitwise_right_shift",
}


@dataclass
class Tracing:
    """A function is writing this graph. Nothing is scheduled, so all has torch's meaning."""

    graph: Graph
    shapes: Sequence[Sequence[int]]  # of this call's inputs
    follows_modes: bool = False  # autocast, no_grad and the default dtype
    device: torch.device | None = None
    began_with_gradients: bool = field(default_factory=torch.is_grad_enabled)

    @property
    def drops_gradients(self) -> bool:
        return self.follows_modes and self.began_with_gradients and not torch.is_grad_enabled()

    @property
    def default_dtype(self) -> torch.dtype:
        dtype = torch.get_default_dtype()
        return dtype if self.follows_modes and dtype in HALF_TYPES else torch.float32

    @property
    def autocast(self) -> torch.dtype | None:
        """The type that torch.autocast asks for at this point of the function."""
        kind = self.device.type if self.follows_modes and self.device else None
        if kind in ("cuda", "cpu") and torch.is_autocast_enabled(kind):
            return torch.get_autocast_dtype(kind)
        return None

    def size(self, extent: Expr) -> int | Size:
        return sized(extent, self._evaluate)

    def _evaluate(self, unknown: Expr) -> Any:
        unknown = self.graph.resolve(unknown)
        places = {symbol.name: self.graph.symbols[symbol] for symbol in unknown.variables}
        return unknown.evaluate({x: self.shapes[n][dim] for x, (n, dim) in places.items()})


TRACINGS: dict[Graph, Tracing] = {}  # those under way


class UnknownOperation(DefinitionError, AttributeError):
    """Also an AttributeError, as `hasattr` expects."""


def translation_of(name: str) -> Callable[..., Any]:
    if name not in ENTRIES:
        raise UnknownOperation(f"{users_line()}: {why_unknown(name)}")
    return ENTRIES[name]


def why_unknown(name: str) -> str:
    if name == "__setitem__":
        return "A fusion's tensors cannot be assigned to. Use torch.where or torch.cat."
    if name.endswith("_") and name[:-1] in ENTRIES:
        return f"{name} changes a tensor in place, which a fusion cannot. Use {name[:-1]}."
    if name in ("item", "tolist", "numpy"):
        return f"{name} needs a tensor's values, and it has none until the program runs."
    return f"fuser does not know the operation {name}. Write it with those of docs/operations.md."


def refuse_outside_tensor(tensor: torch.Tensor) -> NoReturn:
    raise DefinitionError(
        f"{users_line()}: a fused function uses a tensor of shape {list(tensor.shape)} from "
        "outside. Pass it, or the module that holds it, as an argument."
    )


def is_library(module: str | None) -> bool:
    """Whether the module of this name is not the user's."""
    return str(module).partition(".")[0] in _LIBRARIES


def users_line() -> str:
    """The innermost caller outside the libraries."""
    frame = inspect.currentframe()
    while frame is not None:
        if not is_library(frame.f_globals.get("__name__")):
            return f"{frame.f_code.co_filename}:{frame.f_lineno}"
        frame = frame.f_back
    return "In torch"


def as_entry(function: Any, operands: tuple[Any, ...]) -> tuple[str, tuple[Any, ...]]:
    """The entry and its operands, for a function that `__torch_function__` is given."""
    name = f"{function.__name__}"  # as text that Dynamo folds
    if name == "__get__":
        return f"{function.__self__.__name__}", operands
    if name == "where" and function is not torch.where:  # a.where(condition, b)
        return name, (operands[1], operands[0], *operands[2:])
    if name == "embedding" and function is torch.embedding:  # F.embedding has other arguments
        return "aten_embedding", operands
    bare = "rtruediv" if name == "__rdiv__" else name[2:-2]
    if name.startswith("__") and bare in OPERATORS:
        return OPERATORS[bare], operands
    if name.startswith("__r") and bare[1:] in OPERATORS:
        return OPERATORS[bare[1:]], (operands[1], operands[0])
    return name, operands
