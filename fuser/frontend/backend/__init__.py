"""The torch.compile backend. Importing this registers it, where no entry point has.

The graph goes to Inductor, with a pass that first replaces what fuser takes by calls of one
operator. With `emulate`, the same pass is followed by eager execution.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._inductor.custom_graph_pass import CustomGraphPass

from fuser.frontend.backend.flex import rewrite_flex
from fuser.frontend.backend.names import argument_names, name_arguments
from fuser.frontend.backend.options import Options, checked_options
from fuser.frontend.backend.sdpa import rewrite_sdpa
from fuser.frontend.backend.selection import take_segments
from fuser.frontend.backend.training import rewrite_spans
from fuser.runtime.escapes import Escapes, parts_of

Rewrite = Callable[[fx.Graph], None]


def compile_graph(
    module: fx.GraphModule,
    examples: Sequence[Any],
    mode: str | None = None,
    options: dict[str, Any] | None = None,
) -> Callable[..., Any]:
    """What torch.compile calls. docs/torch-compile.md lists the options."""
    checked = checked_options(mode, options)
    inputs = dict(zip(module.graph.find_nodes(op="placeholder"), examples, strict=False))
    escapes = Escapes(module)
    for part in parts_of(module):
        rewrite_spans(part.graph, escapes, checked)
        rewrite_sdpa(part.graph, escapes, checked)
        rewrite_flex(part.graph, inputs, checked)
        part.recompile()
    names = argument_names(module)

    def take(graph: fx.Graph) -> None:
        name_arguments(graph, names)
        take_segments(graph, checked)

    finish = _with_eager if checked.emulates else _with_inductor
    return finish(module, examples, take, checked)


class _Pass(CustomGraphPass):
    """Ours, after those that the user has given the same hook."""

    def __init__(self, users: Rewrite | Sequence[Rewrite] | None, ours: Rewrite) -> None:
        self.rewrites = [users, ours] if callable(users) else [*(users or ()), ours]

    def __call__(self, graph: fx.Graph) -> None:
        for rewrite in self.rewrites:
            rewrite(graph)

    def uuid(self) -> None:
        """Keeps the graph out of Inductor's cache: a segment's number is this process's own."""

    def __deepcopy__(self, memo: object) -> _Pass:
        return self


def _with_inductor(
    module: fx.GraphModule, examples: Sequence[Any], take: Rewrite, options: Options
) -> Any:
    from torch._inductor.compile_fx import compile_fx  # takes seconds

    is_training = False

    def before_patterns(graph: fx.Graph) -> None:
        """Inductor's own patterns would respell attention, so inference is taken before them."""
        nonlocal is_training
        if any(node.name.startswith("tangents") for node in graph.find_nodes(op="placeholder")):
            is_training = True
        else:
            take(graph)

    def after_partition(graph: fx.Graph) -> None:
        if is_training:
            take(graph)

    hooks = {"joint_custom_pre_pass": before_patterns, "post_grad_custom_pre_pass": after_partition}
    passes = {hook: _Pass(options.setting(hook), ours) for hook, ours in hooks.items()}
    return compile_fx(module, list(examples), config_patches=options.inductor | passes)


def _with_eager(
    module: fx.GraphModule, examples: Sequence[Any], take: Rewrite, options: Options
) -> Any:
    def rewritten(module: fx.GraphModule, examples: object) -> Any:
        take(module.graph)
        module.recompile()
        return make_boxed_func(module.forward)

    return aot_autograd(
        fw_compiler=rewritten,
        decompositions=None if options.objection else _decompositions(),
        partition_fn=min_cut_rematerialization_partition,
    )(module, examples)


@functools.cache
def _decompositions() -> dict[Any, Any]:
    """Inductor's, so that the emulator sees a GPU's graph; but small products stay products."""
    from torch._inductor.decomposition import select_decomp_table

    products = ("aten::mm", "aten::bmm", "aten::addmm")
    return {op: rule for op, rule in select_decomp_table().items() if op.name() not in products}


if "fuser" not in torch.compiler.list_backends():
    torch._dynamo.register_backend(compile_graph, name="fuser")
