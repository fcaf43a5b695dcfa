"""`x += y` and `inplace=True` in a traced function give a new tensor, where torch changes the old.

The two differ only if the old value is read again, under another name or through a view, so that
is refused. Views that merely share a base, such as the chunks of one tensor, stay in use.
"""

from __future__ import annotations

from collections.abc import Iterator
from weakref import WeakKeyDictionary, WeakSet

from fuser.errors import DefinitionError
from fuser.ir.graph.operations import Alias, Gather
from fuser.ir.graph.records import Node
from fuser.language.detaching import loses_gradient
from fuser.language.translations import users_line

# Each with the line that did it.
_overwritten: WeakKeyDictionary[Node, str] = WeakKeyDictionary()
_partly_overwritten: WeakKeyDictionary[Node, str] = WeakKeyDictionary()
_gathered_views: WeakSet[Node] = WeakSet()


def note_view(view: Node, base: Node) -> None:
    """A gather is a copy to torch, but not those that make an expansion or a diagonal."""
    while view is not base:
        _gathered_views.add(view)
        view = view.producers[0]


def _is_view(node: Node) -> bool:
    is_copy = isinstance(node.operation, Gather) and node not in _gathered_views
    return isinstance(node.operation, Alias) and not is_copy


def _with_bases(node: Node) -> Iterator[Node]:
    yield node
    while _is_view(node):
        yield (node := node.producers[0])


def overwrite(node: Node) -> None:
    if loses_gradient(node):  # torch would change its values and keep its gradient
        raise DefinitionError(
            f"{users_line()} changes {node.name} in place under no_grad, which a fusion cannot "
            "follow. Write x = x + y.detach() for x += y."
        )
    _overwritten[node] = line = users_line()
    _partly_overwritten.update(dict.fromkeys(_with_bases(node), line))


def check_not_overwritten(node: Node) -> None:
    if not _overwritten:
        return
    lines = [_partly_overwritten.get(node), *map(_overwritten.get, _with_bases(node))]
    if line := next(filter(None, lines), None):
        raise DefinitionError(
            f"{line} changes {node.name} in place, and it is read again under another name. A "
            "fusion cannot follow that: write x = x + y for x += y, and no inplace=True."
        )
