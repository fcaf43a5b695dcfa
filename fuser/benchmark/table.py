"""Results as a table, a line at a time, so that each row can be shown as soon as it is measured."""

from __future__ import annotations

import itertools
import statistics
from collections.abc import Iterable, Iterator

from fuser.benchmark.results import Result
from fuser.benchmark.rows import GROUPS, group_of

_COLUMNS = "{:24}{:>7}{:>10}{:>13}{:>10}  {}"
HEADING = "A ratio is the fastest peer's time over fuser's: above 1, fuser is ahead.\n\n"
HEADING += _COLUMNS.format("", "Ratio", "fuser µs", "Rate", "Peer µs", "Fastest peer (the others)")


def lines(results: Iterable[tuple[str, Result]]) -> Iterator[str]:
    for group, rows in itertools.groupby(results, key=lambda row: group_of(row[0])):
        yield f"{group}: {GROUPS.get(group, group)}"
        ratios = []
        for name, result in rows:
            yield _line(name.replace(f"{group}/", "  ", 1), result)
            yield from (f"{time:41.1f}  {kernel}" for kernel, time in result.kernels)
            ratios += [result.ratio] if result.ratio else []
        if len(ratios) > 1:
            mean = statistics.geometric_mean(ratios)
            spread = f"{len(ratios)} rows, from {min(ratios):.3f} to {max(ratios):.3f}"
            yield f"{'  Geometric mean':24}{mean:7.3f}  {spread}"
        yield ""


def _line(label: str, result: Result) -> str:
    if not result.ours:
        return f"{label:24}  {result.note or f'right, within {result.error:.4f}'}"
    rate = ""
    if result.flop:
        rate = f"{result.flop / result.microseconds / 1e6:.0f} TFLOP/s"
    elif result.traffic:
        rate = f"{result.traffic / result.microseconds / 1e6:.2f} TB/s"
    ratio, peer, peer_time = "-", "", "-"
    if result.ratio:
        peer = result.fastest_peer
        ratio, peer_time = f"{result.ratio:.3f}", f"{result.peers[peer]:.1f}"
    others = result.peers | (result.ours if len(result.ours) > 1 else {})
    remarks = [f"{name} {time:.1f}" for name, time in others.items() if name != peer]
    if remark := "; ".join(filter(None, [*remarks, result.note])):
        peer += f" ({remark})"
    return _COLUMNS.format(label, ratio, f"{result.microseconds:.1f}", rate, peer_time, peer)
