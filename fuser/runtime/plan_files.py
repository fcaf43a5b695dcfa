"""A plan as JSON, and the digest by which it knows its fusion. docs/plans.md gives the format."""

from __future__ import annotations

import hashlib
import json
from dataclasses import asdict, dataclass, replace
from typing import Any

from fuser.errors import FuserError, InputError
from fuser.ir.graph.operations import function_of
from fuser.ir.graph.records import Graph, Use
from fuser.scheduler.config import FREE, Config, changed
from fuser.scheduler.pins import Phase, Pin

_FORMAT, _VERSION = "fuser plan", 1


@dataclass(frozen=True)
class PlannedKernel:
    name: str
    config: Config
    blocks: int
    estimated_us: float | None  # None for a hand schedule


@dataclass(frozen=True)
class Record:
    """All that a file holds."""

    fusion: str  # its digest
    arch: str
    scratch_bytes: int
    kernels: tuple[PlannedKernel, ...]
    pins: tuple[Pin | None, ...]  # of each kernel


def digest_of(graph: Graph) -> str:
    """Of the maths. Names and extents do not count, as a plan serves other extents too."""
    numbers = {t: n for n, t in enumerate(dict.fromkeys([*graph.inputs, *graph.live.order]))}
    described: list[Any] = [bool(graph.calls), [numbers[output] for output in graph.outputs]]
    for tensor in numbers:
        operands = [
            [numbers[x.tensor], x.dims] if isinstance(x, Use) else repr(x)
            for x in tensor.operation.operands
        ]
        kind = function_of(tensor) or getattr(tensor.operation, "label", "")
        described.append([kind, str(tensor.dtype), tensor.visible_dims(), operands])
    return hashlib.sha256(json.dumps(described).encode()).hexdigest()[:16]


def to_text(record: Record) -> str:
    """With a line for each kernel."""
    head = {"format": _FORMAT, "version": _VERSION, "fusion": record.fusion, "arch": record.arch}
    facts = json.dumps(head | {"scratch_bytes": record.scratch_bytes})[1:-1]
    kernels = ",\n".join(f"  {json.dumps(x)}" for x in map(_entry, record.kernels, record.pins))
    return f'{{{facts},\n "kernels": [\n{kernels}\n]}}\n'


def _entry(kernel: PlannedKernel, pin: Pin | None) -> dict[str, Any]:
    config = {name: x for name, x in asdict(kernel.config).items() if x is not None}
    entry = asdict(kernel) | {"config": config}
    if pin:
        cut = {"reads": pin.reads, "stores": pin.stores, "tensor_cores": pin.is_tiled}
        is_in_pieces = pin.config.split != kernel.config.split
        cut |= {"chunks": asdict(pin.phase)} if pin.phase else {}
        entry["cut"] = cut | ({"in_pieces": True} if is_in_pieces else {})
    return entry


def from_text(text: str | bytes, source: str) -> Record:
    try:
        whole = json.loads(text)
        if not isinstance(whole, dict) or whole.get("format") != _FORMAT:
            raise InputError(f"{source} is not a saved plan of fuser.")
        if (version := _field(whole, "version", int)) > _VERSION:
            raise InputError(
                f"{source} has format version {version}, and this fuser reads up to {_VERSION}. "
                "Upgrade fuser, or save the plan again."
            )
        entries = _field(whole, "kernels", list)
        kernels = tuple(map(_kernel, entries))
        fusion, arch = _field(whole, "fusion", str), _field(whole, "arch", str)
        pins = tuple(map(_pin, entries, kernels))
        return Record(fusion, arch, _field(whole, "scratch_bytes", int), kernels, pins)
    except InputError:
        raise
    except (FuserError, RecursionError, TypeError, ValueError) as error:
        raise InputError(f"{source} is damaged: {error}") from error


def _field(entry: Any, name: str, *kinds: type) -> Any:
    if not isinstance(entry, dict) or type(entry.get(name)) not in kinds:
        raise ValueError(f"{name!r} is missing, or is no {kinds[0].__name__}.")
    if isinstance(entry.get(name), int | float) and not 0 <= entry[name] < 2**63:
        raise ValueError(f"{name!r} is out of range.")
    return entry.get(name)


def _kernel(entry: Any) -> PlannedKernel:
    return PlannedKernel(
        _field(entry, "name", str),
        changed(FREE, _field(entry, "config", dict)),
        _field(entry, "blocks", int),
        _field(entry, "estimated_us", float, int, type(None)),
    )


def _pin(entry: dict[str, Any], kernel: PlannedKernel) -> Pin | None:
    if (cut := entry.get("cut")) is None:
        return None
    reads, stores = (tuple(_field(cut, side, list)) for side in ("reads", "stores"))
    if not all(isinstance(name, str) for name in (*reads, *stores)):
        raise ValueError("a tensor's name is no str.")
    config = replace(kernel.config, split=None) if cut.get("in_pieces") else kernel.config
    chunks = _field(cut, "chunks", dict, type(None))
    phase = chunks and Phase(
        _field(chunks, "product", str), _field(chunks, "dim", int), _field(chunks, "part", str)
    )
    return Pin(reads, stores, _field(cut, "tensor_cores", bool), config, phase or None)
