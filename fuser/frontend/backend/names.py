"""Names for a region's kernel and tensors, from what FX remembers of the user's program."""

from __future__ import annotations

import re
from collections.abc import Sequence

from torch import fx

_MOST_WORDS = 4  # in a kernel's name
_PRODUCTS = ("mm", "bmm", "addmm", "baddbmm")


def argument_names(module: fx.GraphModule) -> list[str]:
    """Of Dynamo's graph: L_x_ is x, and L_self_modules_up_parameters_weight_ is up_weight."""
    names = []
    for node in module.graph.find_nodes(op="placeholder"):
        root, *path = re.split("_(?:modules|parameters|buffers)_", str(node.target).strip("_"))
        words = [word for word in path if not word.isdigit()][-2:]
        names.append("_".join(words) or re.sub("^[LG]_", "", root))
    return names


def name_arguments(graph: fx.Graph, names: Sequence[str]) -> None:
    """An ATen graph knows its arguments only by their place in Dynamo's."""
    for node in graph.find_nodes(op="placeholder"):
        place = getattr(node.meta.get("desc"), "idx", len(names))
        if place < len(names):
            node.meta["fuser_name"] = names[place]
        elif node.name.startswith("tangents"):
            node.meta["fuser_name"] = "grad_out"


def statement_of(node: fx.Node) -> str:
    """The node of Dynamo's graph that this is part of. It has the name of the user's variable."""
    name, sources = node.name, node.meta.get("from_node")
    while sources:
        name, sources = sources[0].name, sources[0].from_node
    return name


def tensor_name(node: fx.Node) -> str:
    name = node.meta.get("fuser_name") or re.sub(r"_\d+$", "", statement_of(node))
    if name == "linear" and (modules := node.meta.get("nn_module_stack")):
        path, _ = list(modules.values())[-1]
        return last if (last := path.rpartition(".")[2]).isidentifier() else name
    return "cast" if name == "convert_element_type" else name


def kernel_name(work: Sequence[fx.Node]) -> str:
    """The operations as they were before torch decomposed them, such as matmul_gelu."""
    words = []
    for node in work:
        word = str(node.meta.get("original_aten") or node.target).split(".")[1].strip("_")
        if word not in ("to_copy", "convert_element_type"):
            words.append("matmul" if word in _PRODUCTS else word)
    return "_".join(list(dict.fromkeys(words))[:_MOST_WORDS]) or "cast"
