"""Joining groups without tensor cores to their producers and siblings, while they have a frame."""

from __future__ import annotations

from collections.abc import Sequence

from fuser.ir.graph.operations import Pointwise
from fuser.ir.graph.records import Node
from fuser.scheduler.frames import frame_of
from fuser.scheduler.kinds import is_index, root_of
from fuser.scheduler.segmentation.groups import MOST_MEMBERS, Group, Groups

_SIBLINGS = 3  # earlier readers of a tensor that each reader tries to join


def join_producers(groups: Groups) -> None:
    for node in groups.nodes:
        for source in sorted(groups.reads[node], key=groups.place.__getitem__, reverse=True):
            _join(groups, groups.of[source], groups.of[node], through=source)


def join_siblings(groups: Groups) -> None:
    """Groups that read one tensor can read it once."""
    latest: dict[Node, list[Node]] = {}
    for node in groups.nodes:
        for source in node.producers:
            for sibling in latest.setdefault(source, [])[-_SIBLINGS:]:
                _join(groups, groups.of[sibling], groups.of[node], through=source)
            latest[source].append(node)


def _join(groups: Groups, theirs: Group, mine: Group, through: Node) -> None:
    if mine is theirs or mine.is_tiled or theirs.is_tiled:
        return
    members = [*theirs.members, *mine.members]
    if len(members) > MOST_MEMBERS or not groups.is_convex(members, mine.mask | theirs.mask):
        return
    if _plainly_fits(groups, mine, theirs, through) or _has_frame(groups, members):
        groups.merge([theirs, mine])


def _plainly_fits(groups: Groups, mine: Group, theirs: Group, through: Node) -> bool:
    """The usual cases, which need no search through all the members for a frame."""
    node = mine.members[0]
    if mine.is_plain and theirs.is_plain and theirs.members[0].shape == through.shape == node.shape:
        return True
    return (  # one pointwise operation on members of its own shape, and numbers
        len(mine.members) == 1
        and isinstance(node.operation, Pointwise)
        and all(groups.of.get(t) is theirs and t.shape == node.shape for t in node.producers)
    )


def _has_frame(groups: Groups, members: Sequence[Node]) -> bool:
    addresses = {tensor for node in members for tensor in groups.addresses(node)}
    computed = [
        tensor
        for tensor in groups.contents(members)
        if not is_index(root_of(tensor)) and root_of(tensor) not in addresses
    ]
    stored = groups.stored(members)
    frame = frame_of(computed, stored) if set(stored) <= set(computed) else None
    return frame is not None and not frame.starves(groups.call)
