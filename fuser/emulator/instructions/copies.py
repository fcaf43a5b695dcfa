"""Asynchronous copies: cp.async, and bulk copies with or without a tensor map."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from fuser.emulator.decoding import Operation, Run, decodes
from fuser.emulator.faults import Fault, Unknown
from fuser.emulator.formats import DTYPES, UNITS, Array, narrow
from fuser.emulator.instructions.loads import load
from fuser.emulator.instructions.mbarriers import Mbarriers
from fuser.emulator.machine import Machine, Unit
from fuser.emulator.memory import require_aligned
from fuser.emulator.ordering import FINISHED, Kind
from fuser.emulator.shared import OFFSET_MASK, RANK_SHIFT, swizzled
from fuser.emulator.tensor_map import TensorMap, decode_tensor_map


@decodes("cp.async")
def _copy(op: Operation) -> Run:
    hinted = bool(op.take("L2::cache_hint"))
    op.ignore("L2::")
    op.need("ca", "cg"), op.need("shared", "shared::cta"), op.need("global")
    to, origin, size_text, *rest = op.operands[: len(op.operands) - hinted]
    target, source, size = op.address(to), op.address(origin), int(size_text, 0)
    limit = rest[0] if rest else size_text
    skips = op.slots.dtypes[op.slot(limit, "u32")].kind == "b"
    read_limit = op.picked(limit, "pred" if skips else "u32")

    def run(machine: Machine) -> None:
        threads, addresses = machine.active.threads, source(machine)
        lengths = ~read_limit(machine) * size if skips else read_limit(machine)
        values, whole = np.zeros(len(threads), UNITS[size]), lengths == size
        values[whole] = machine.memory.load(addresses[whole], size)
        if (partial := ~whole & (lengths != 0)).any():
            if lengths.max() > size:
                raise Fault(f"Out-of-bounds access: {lengths.max()} source bytes for {size}")
            require_aligned(addresses[partial], size, "global")
            wanted = partial[:, None] & (np.arange(size) < lengths[:, None])
            bytes_ = machine.memory.load((addresses[:, None] + np.arange(size))[wanted], 1)
            values.view(np.uint8)[wanted.ravel()] = bytes_
        places = machine.shared_places(threads, target(machine), size)
        machine.shared.count_conflicts(threads, places, size)
        machine.shared.store(places, values, machine.accessor(Kind.CP_ASYNC, threads))

    return run


@decodes("cp.async.commit_group", "cp.async.bulk.commit_group")
def _commit(op: Operation) -> Run:
    kind = Kind.BULK_STORE if "bulk" in op.name else Kind.CP_ASYNC
    return lambda machine: machine.ordering.commit_group(kind, machine.active.threads)


@decodes("cp.async.wait_group", "cp.async.bulk.wait_group")
def _wait(op: Operation) -> Run:
    kind = Kind.BULK_STORE if "bulk" in op.name else Kind.CP_ASYNC
    op.take("read")
    pending = int(op.operands[0], 0)
    return lambda machine: machine.ordering.wait_group(
        kind, machine.active.threads, pending, machine.active.threads >> 5
    )


@decodes("cp.async.wait_all")
def _wait_all(op: Operation) -> Run:
    return lambda machine: machine.ordering.finish(Kind.CP_ASYNC, machine.active.warps)


@dataclass(frozen=True)
class _Transfer:
    """One thread's bulk copy: global memory in pieces of `size` bytes, shared memory in 16."""

    thread: Array
    size: int
    global_addresses: Array
    inside: Array
    shared_address: int
    tensor_map: TensorMap | None = None

    def places(self, machine: Machine, address: int) -> Array:
        """Those of the shared pieces, if the first is at `address`."""
        block, size = int(self.thread[0]) // machine.block_threads, self.size * len(self.inside)
        alignment, swizzle = (128, self.tensor_map.swizzle) if self.tensor_map else (16, 0)
        first = machine.shared.locate_range(block, address, size, alignment)
        return swizzled(np.arange(first, first + size, 16), swizzle)


_Transfers = Callable[[Machine], Iterator[_Transfer]]


def _tensor_transfers(op: Operation, shared: str, tensor: str) -> _Transfers:
    [rank] = op.need_numbers(r"(\d)d")
    op.take("tile")
    pointer, _, vector = tensor.strip("[]").partition(",")
    start, map_address = op.address(shared), op.address(pointer)
    coordinates = op.each_picked(vector.strip(), "s32")

    def transfers(machine: Machine) -> Iterator[_Transfer]:
        threads, starts, maps = machine.active.threads, start(machine), map_address(machine)
        require_aligned(maps, 64, "tensor map")
        pieces = (maps[:, None] + np.arange(0, 128, 16)).ravel()
        encoded = load(machine, None, threads.repeat(8), pieces, 16).reshape(-1, 8)
        corners = np.array([read(machine) for read in coordinates]).T.tolist()
        for index, corner in enumerate(corners):
            tensor_map = decode_tensor_map(encoded[index].tobytes())
            if len(tensor_map.box) != rank:
                raise Fault(f"Bad tensor map: it has rank {len(tensor_map.box)}, not {rank}")
            thread, start_address = threads[index : index + 1], int(starts[index])
            yield _Transfer(thread, *tensor_map.addresses(corner), start_address, tensor_map)

    return transfers


def _linear_transfers(op: Operation, shared: str, global_: str, size: str) -> _Transfers:
    start, address, length = op.address(shared), op.address(global_), op.picked(size, "u32")

    def transfers(machine: Machine) -> Iterator[_Transfer]:
        for thread, here, there, bytes_ in zip(
            machine.active.threads, start(machine), address(machine), length(machine), strict=True
        ):
            if bytes_ % 16 or not bytes_:
                raise Fault(f"Misaligned access: a bulk copy of {bytes_} bytes", int(thread))
            offsets = np.arange(0, int(bytes_), 16)
            yield _Transfer(np.array([thread]), 16, there + offsets, offsets >= 0, int(here))

    return transfers


@decodes("cp.async.bulk", "cp.reduce.async.bulk")
def _bulk_copy(op: Operation) -> Run:
    op.ignore("L2::", "cta_group::1")
    spaces = "global", "shared::cta", "shared::cluster"
    destination, source = op.need(*spaces), op.need(*spaces)
    inward, outward = destination != "global", source != "global"
    if inward == outward or (inward and "reduce" in op.name):
        raise Unknown
    shared, global_ = op.operands[:2] if inward else op.operands[1::-1]
    if op.take("tensor"):
        transfers, rest = _tensor_transfers(op, shared, global_), op.operands[2:]
    else:
        transfers, rest = _linear_transfers(op, shared, global_, op.operands[2]), op.operands[3:]
    if inward:
        return _bulk_load(op, transfers, rest, is_own_block=destination == "shared::cta")
    return _bulk_store(op, transfers)


def _bulk_load(
    op: Operation, transfers: _Transfers, operands: list[str], is_own_block: bool
) -> Run:
    op.need("mbarrier::complete_tx::bytes")
    barrier_address = op.address(operands[0])
    receivers = op.picked(operands[1], "b16") if op.take("multicast::cluster") else None
    if receivers and is_own_block:
        raise Unknown

    def deliver(machine: Machine, transfer: _Transfer, to: int, values: Array, signal: int) -> None:
        thread = transfer.thread
        ordering, barriers = machine.ordering, machine.unit(Mbarriers)
        place = machine.shared.locate_range(int(thread[0]) // machine.block_threads, signal, 8, 8)
        barrier, agent = barriers.find(place, thread >> 5), ordering.barrier_agent(signal)
        who = replace(machine.accessor(Kind.BULK_LOAD, thread), agents=np.array([agent]))
        machine.shared.store(transfer.places(machine, to), values, who)
        clock = np.zeros_like(barrier.gathering)
        clock[FINISHED, agent] = ordering.tick()
        barriers.signal(barrier, clock, bytes_=-values.nbytes)

    def run(machine: Machine) -> None:
        signals = barrier_address(machine).tolist()
        masks = receivers(machine).tolist() if receivers else None
        for index, transfer in enumerate(transfers(machine)):
            inside, to, signal = transfer.inside, transfer.shared_address, signals[index]
            box = np.zeros(len(inside), UNITS[transfer.size])
            box[inside] = machine.memory.load(transfer.global_addresses[inside], transfer.size)
            if transfer.tensor_map and transfer.tensor_map.rounds_to_tf32:
                box = narrow(box.view(DTYPES["f32"]), "tf32")
            values = box.view(UNITS[16])
            own_rank = int(transfer.thread[0]) // machine.block_threads % machine.cluster_size
            if is_own_block and {to >> RANK_SHIFT, signal >> RANK_SHIFT} != {own_rank}:
                raise Fault(
                    "Out-of-bounds access: a copy to .shared::cta names another block's memory",
                    int(transfer.thread[0]),
                )
            if masks is None:
                deliver(machine, transfer, to, values, signal)
                continue
            for rank in range(masks[index].bit_length()):
                if masks[index] >> rank & 1:
                    base = rank << RANK_SHIFT
                    there = to & OFFSET_MASK | base
                    deliver(machine, transfer, there, values, signal & OFFSET_MASK | base)

    return run


class _BulkStores(Unit):
    """A block's shared memory must outlive the stores that read it."""

    def __init__(self, machine: Machine) -> None:
        super().__init__(machine)
        self.last: dict[int, tuple[int, int]] = {}  # warp -> time and line of its last store

    def on_exit(self) -> None:
        machine, ordering = self.machine, self.machine.ordering
        for warp, (time, line) in self.last.items():
            seen = ordering.clocks[warp, FINISHED, ordering.agents(Kind.BULK_STORE, np.array(warp))]
            exited = machine.shared.exited[warp // machine.launch.block_warps]
            if exited and seen < time and "wait" not in machine.waived:
                raise Fault(
                    f"Missing wait: the block exits while the bulk store at line {line} "
                    "may still read its shared memory",
                    32 * warp,
                )


def _bulk_store(op: Operation, transfers: _Transfers) -> Run:
    op.need("bulk_group")
    adds = "reduce" in op.name and op.need("add")
    op.take("f32")  # a tensor map here has no type: its 4-byte elements are summed as float32

    def run(machine: Machine) -> None:
        for transfer in transfers(machine):
            thread, size, inside = transfer.thread, transfer.size, transfer.inside
            places = transfer.places(machine, transfer.shared_address)
            box = machine.shared.load(places, 16, machine.accessor(Kind.BULK_STORE, thread))
            addresses, values = transfer.global_addresses[inside], box.view(UNITS[size])[inside]
            if adds:
                if transfer.tensor_map and transfer.tensor_map.strides[0] != 4:
                    raise Fault("Unknown instruction: a bulk reduction of other than float32")
                old = machine.memory.load(addresses, size)
                values = (old.view(DTYPES["f32"]) + values.view(DTYPES["f32"])).view(UNITS[size])
            machine.memory.store(addresses, values, machine.line)
            machine.unit(_BulkStores).last[int(thread[0]) >> 5] = machine.ordering.now, machine.line

    return run
