"""A graph as text and back: its maths, its names and its schedule.

The text is JSON, and reading it runs no code. A value that JSON lacks is a list that starts with
its kind. Nodes and terms lie in tables and are cited by their place, so a deep graph needs no deep
recursion, and a shared term is written once:

    Use(x, (0, None))   ["record", "fuser.ir.graph.records.Use", {"tensor": ["node", 0], ...}]
"""

from __future__ import annotations

import dataclasses
import functools
import json
import sys
from enum import Enum
from typing import Any

import torch

from fuser.errors import DefinitionError
from fuser.ir.graph.axes import Axis
from fuser.ir.graph.records import Graph, Node
from fuser.ir.index.expr import Atom, Expr

_FORMAT = 2  # raise it when a record keeps its fields but changes its meaning
_PLAIN = (int, str, type(None), float)
_COLLECTIONS = {kind.__name__: kind for kind in (tuple, list, set, frozenset)}
_UNSAVED = ("graph", "is_draft", "learnt", "_live", "_readers", "_respaced")

Term = Expr | Atom | Axis


def graph_to_text(graph: Graph) -> str:
    """The same in every process, as the disk cache knows a graph by it."""
    writer = _Writer(graph := graph.copy())
    graph._mentions = {x: graph._mentions[x] for x in sorted(graph._mentions, key=_in_order)}
    nodes = [writer.attributes(node) for node in graph.by_name.values()]
    whole = {"format": _FORMAT, "graph": writer.attributes(graph), "nodes": nodes}
    return json.dumps(whole | {"terms": writer.terms})


def graph_from_text(text: str) -> Graph:
    try:
        whole = json.loads(text)
        if whole["format"] != _FORMAT:
            raise ValueError(f"its format is {whole['format']}, not {_FORMAT}")
        return _Reader(whole["terms"], len(whole["nodes"])).graph(whole["graph"], whole["nodes"])
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise unreadable(error) from error


def value_to_text(value: Any) -> str:
    """Of records that cite no node, though they may hold whole graphs."""
    writer = _Writer(Graph())
    return json.dumps([writer.write(value), writer.terms])


def value_from_text(text: str) -> Any:
    try:
        value, terms = json.loads(text)
        return _Reader(terms, 0).read(value)
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise unreadable(error) from error


def unreadable(cause: Exception) -> DefinitionError:
    return DefinitionError(
        f"A saved fusion is damaged, or comes from another version of fuser ({cause}). Define and "
        "save it again."
    )


def _name_of(kind: type) -> str:
    return f"{kind.__module__}.{kind.__name__}"


@functools.cache
def _kind_named(name: str) -> Any:
    module, _, own = name.rpartition(".")
    kind = getattr(sys.modules[module], own) if module.startswith("fuser.") else None
    if not isinstance(kind, type) or not (issubclass(kind, Enum) or dataclasses.is_dataclass(kind)):
        raise TypeError(f"{name} is no part of a fusion")
    return kind


@functools.cache
def _field_names(kind: Any) -> list[str]:
    return [field.name for field in dataclasses.fields(kind)]


def _in_order(member: Any) -> str:
    """Of a set. A symbol's repr has its address."""
    return getattr(member, "name", None) or repr(member)


def _check_names(found: Any, expected: Any) -> None:
    if different := (set(found) ^ set(expected)).difference(_UNSAVED):
        raise ValueError(f"the fields {sorted(different)} differ")


class _Writer:
    def __init__(self, graph: Graph) -> None:
        self.node_places = {node: place for place, node in enumerate(graph.by_name.values())}
        self.term_places: dict[Term, int] = {}
        self.terms: list[Any] = []  # each after its parts

    def attributes(self, owner: Graph | Node) -> dict[str, Any]:
        return {name: self.write(x) for name, x in vars(owner).items() if name not in _UNSAVED}

    def write(self, value: Any) -> Any:
        if isinstance(value, _PLAIN):
            return value
        if type(value) in _COLLECTIONS.values():
            items = sorted(value, key=_in_order) if isinstance(value, set | frozenset) else value
            return [type(value).__name__, *map(self.write, items)]
        if isinstance(value, dict):
            return ["dict", *map(self.write, value.items())]
        if isinstance(value, torch.dtype):
            return ["dtype", str(value).removeprefix("torch.")]
        if isinstance(value, Enum):
            return ["enum", _name_of(type(value)), value.name]
        if isinstance(value, Graph):
            return ["graph", graph_to_text(value)]
        if isinstance(value, Node):
            return ["node", self.node_places[value]]
        if isinstance(value, Term):
            return ["term", self.place_of(value)]
        return self.record(value)

    def record(self, value: Any) -> list[Any]:
        kind: type = type(value)
        fields = {name: self.write(getattr(value, name)) for name in _field_names(kind)}
        return ["record", _name_of(kind), fields]

    def place_of(self, term: Term) -> int:
        if term not in self.term_places:
            self.terms.append(self.record(term))
            self.term_places[term] = len(self.terms) - 1
        return self.term_places[term]


class _Reader:
    def __init__(self, terms: list[Any], count: int) -> None:
        self.nodes = [object.__new__(Node) for _ in range(count)]  # a node may cite a later one
        self.terms: list[Term] = []
        for term in terms:
            self.terms.append(self.read(term))

    def graph(self, attributes: dict[str, Any], nodes: list[dict[str, Any]]) -> Graph:
        graph = Graph()
        _check_names(attributes, vars(graph))
        vars(graph).update({name: self.read(x) for name, x in attributes.items()})
        for node, fields in zip(self.nodes, nodes, strict=True):
            _check_names(fields, _field_names(Node))
            vars(node).update({name: self.read(x) for name, x in fields.items()}, graph=graph)
            graph.redefine(node, node.operation)
        return graph

    def read(self, value: Any) -> Any:
        if type(value) is not list:
            return value
        match value:
            case ["node", place]:
                return self.nodes[place]
            case ["graph", text]:
                return graph_from_text(text)
            case ["term", place]:
                return self.terms[place]
            case ["record", name, fields]:
                kind = _kind_named(name)
                _check_names(fields, _field_names(kind))
                return kind(*(self.read(fields[field]) for field in _field_names(kind)))
            case ["enum", name, member]:
                return _kind_named(name)[member]
            case ["dtype", name]:
                return getattr(torch, name)
            case ["dict", *pairs]:
                return dict(map(self.read, pairs))
            case [collection, *items]:
                return _COLLECTIONS[collection](map(self.read, items))
        return value
