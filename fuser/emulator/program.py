"""A kernel made ready to run: basic blocks of decoded steps, and which registers are live where."""

import functools
from dataclasses import dataclass, field, replace

import fuser.emulator.instructions  # noqa: F401  (registers the decoders)
from fuser.emulator.contraction import contracted
from fuser.emulator.decoding import Operation, Reader, Slots, Step, Together, decode
from fuser.emulator.faults import Unknown
from fuser.emulator.parser import Instruction, Kernel, parse

_JUMPS = {"bra", "bra.uni", "brx.idx", "brx.idx.uni", "ret", "ret.uni", "exit"}


class UnknownInstruction(Exception):
    def __init__(self, instruction: Instruction) -> None:
        self.instruction = instruction


@dataclass(eq=False)
class Block:
    """Steps that run without a pause; only the first may have to wait.

    Threads that pass the guard of `jump` go to one of `targets`, chosen by `choice`, or exit if
    there are none. The others go on to `following`.
    """

    steps: list[Step] = field(default_factory=list)
    jump: Step | None = None
    targets: list["Block"] = field(default_factory=list)
    choice: Reader | None = None
    following: "Block | None" = None
    together: Together = Together.THREAD
    rank: int = -1
    live: frozenset[int] = frozenset()  # on entry
    writes: frozenset[int] = frozenset()

    @property
    def successors(self) -> list["Block"]:
        return [*self.targets, *filter(None, [self.following])]

    @property
    def all_steps(self) -> list[Step]:
        return [*self.steps, *filter(None, [self.jump])]


@dataclass(frozen=True)
class Program:
    """`blocks` is in order of rank: a join comes after the branches that lead to it."""

    kernel: Kernel
    slots: Slots
    blocks: list[Block]


@functools.lru_cache(maxsize=16)
def prepare(ptx: str) -> Program:
    kernel = parse(ptx)
    slots = Slots({variable.name for variable in kernel.variables})
    blocks = _in_reverse_postorder(_cut_into_blocks(kernel.instructions, slots))
    _find_live_registers(blocks)
    return Program(kernel, slots, blocks)


def _cut_into_blocks(instructions: list[Instruction], slots: Slots) -> list[Block]:
    targets = {
        index: each.scope.find_targets(each.operands[-1]) if each.operands else []
        for index, each in enumerate(instructions)
        if each.opcode in _JUMPS
    }
    starts = {0, *(index + 1 for index in targets), *(to for tos in targets.values() for to in tos)}
    starting_at = {index: Block() for index in starts}
    blocks: list[Block] = []

    def begin(block: Block) -> Block:
        if blocks and (blocks[-1].jump is None or blocks[-1].jump.guard):
            blocks[-1].following = block
        blocks.append(block)
        return block

    for index, instruction in enumerate(contracted(instructions, starts)):
        block = begin(starting_at[index]) if index in starts else blocks[-1]
        if index in targets:
            operation = Operation(instruction, instruction.opcode, slots)
            block.jump, block.targets = operation.step, [starting_at[to] for to in targets[index]]
            if instruction.guard:
                block.jump.guard = operation.source(instruction.guard, "pred")
            if len(instruction.operands) == 2:
                block.choice = operation.source(instruction.operands[0], "u32")
            continue
        try:
            step = decode(instruction, slots)
        except Unknown:
            raise UnknownInstruction(instruction) from None
        if step.together > block.together and block.steps and (step.arrive or not step.ready):
            block = begin(Block())
        if step.arrive:
            block.steps.append(replace(step, run=step.arrive, ready=None, writes=[]))
            block.together, step.together = max(block.together, step.together), Together.THREAD
        if step.ready and block.steps:
            block = begin(Block())
        block.steps.append(step)
        block.together = max(block.together, step.together)
    return blocks


def _in_reverse_postorder(blocks: list[Block]) -> list[Block]:
    """Later successors are visited first, which keeps to the order of the text where it can."""
    position = {block: index for index, block in enumerate(blocks)}
    finished: list[Block] = []
    seen, path = {blocks[0]}, [blocks[0]]
    while path:
        if unseen := [block for block in path[-1].successors if block not in seen]:
            path.append(max(unseen, key=position.__getitem__))
            seen.add(path[-1])
        else:
            finished.append(path.pop())
    for rank, block in enumerate(reversed(finished)):
        block.rank = rank
    return finished[::-1]


def _find_live_registers(blocks: list[Block]) -> None:
    overwritten: dict[Block, set[int]] = {}
    for block in blocks:
        needed: set[int] = set()
        overwritten[block] = set()
        for step in reversed(block.all_steps):
            if step.guard is None:
                needed.difference_update(step.writes)
                overwritten[block].update(step.writes)
            needed.update(step.reads)
        block.live = frozenset(needed)
        block.writes = frozenset(slot for step in block.steps for slot in step.writes)
    changed = True
    while changed:
        changed = False
        for block in reversed(blocks):
            for successor in block.successors:
                if missing := successor.live - block.live - overwritten[block]:
                    block.live, changed = block.live | missing, True
    # Dropping a block's own temporaries at their last use keeps the working set in the cache.
    lasting = set().union(*(block.live for block in blocks))
    for block in blocks:
        later = set(block.jump.reads if block.jump else ())
        for step in reversed(block.steps):
            step.last_uses = tuple({*step.reads, *step.writes} - later - lasting)
            later.update(step.last_uses)
