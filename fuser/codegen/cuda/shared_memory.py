"""Placing a kernel's shared buffers, the most strictly aligned first."""

from __future__ import annotations

from fuser.codegen.analysis.elements import Elements
from fuser.codegen.kernel_ir import C_TYPES, Access, Address
from fuser.errors import ScheduleError
from fuser.ir.graph.enums import MemoryType


def lay_out_shared(accesses: list[Access], elements: Elements) -> tuple[list[str], int]:
    """The lines that say where each buffer is, and the bytes that all take."""
    buffers = [
        b for b in dict.fromkeys(x.buffer for x in accesses) if b.memory is MemoryType.Shared
    ]
    addressed = {x.buffer for x in accesses if isinstance(x, Address)}
    indexed = {x.buffer for x in accesses if not isinstance(x, Address)}
    lines, end = ["  extern __shared__ __align__(1024) char shared[];"], 0
    if addressed.intersection(buffers):
        lines.append("  const u32 shared_at = __cvta_generic_to_shared(shared);")
    pools: dict[tuple[str, bool], int] = {}
    for buffer in sorted(buffers, key=lambda buffer: -buffer.alignment):
        start = -(-end // buffer.alignment) * buffer.alignment
        size = buffer.bytes
        if buffer.pool:
            start = pools.setdefault(pool := (buffer.pool, buffer.is_ring), start)
            size = max(b.bytes for b in buffers if (b.pool, b.is_ring) == pool)
        size = -(-size // 16) * 16  # NVRTC may widen a load to the whole vector
        end, kind, at = max(end, start + size), C_TYPES[buffer.dtype], f"{start}"
        if (teams := elements.nests.teams) > 1 and not buffer.is_ring:
            size = -(-size // buffer.alignment) * buffer.alignment
            end, at = start + teams * size, f"{start} + team * {size}"
        if buffer in indexed:
            lines.append(f"  {kind}* const {buffer.name} = ({kind}*)(shared + {at});")
        if buffer in addressed:
            lines.append(
                f"  const u32 {elements.arguments.names.address(buffer)} = shared_at + {at};"
            )
        lines[-1] += f"  // {buffer.layout}" if buffer.layout else ""
    target = elements.target
    if end > target.shared_bytes:
        sizes = ", ".join(f"{b.label} {b.bytes}" for b in buffers if b.label)
        raise ScheduleError(
            f"The schedule needs {end} bytes of shared memory ({sizes}), and {target.name} has "
            f"{target.shared_bytes}. Use smaller tiles or fewer stages."
        )
    return (lines if buffers else []), end
