"""The lowering, from top to bottom. It sees tensors, axes, memory types and instructions."""

from __future__ import annotations

from fuser.arch.targets import Target
from fuser.codegen import pipelines, rings, tightening
from fuser.codegen.arguments import Arguments, Names
from fuser.codegen.elements import Elements
from fuser.codegen.interface import Lowered, Signature
from fuser.codegen.kernel import finish_kernel
from fuser.codegen.kernel_ir import Body, Call
from fuser.codegen.nests import Nests
from fuser.codegen.residence import Residence, stage_results
from fuser.codegen.skipping import skip_hidden_tiles
from fuser.codegen.statements import build_statements
from fuser.codegen.synchronisation import synchronise
from fuser.ir.enums import THREAD_TYPES, ParallelType
from fuser.ir.fusion import Fusion


def lower(fusion: Fusion, signature: Signature, target: Target) -> Lowered:
    """CUDA for a scheduled fusion, which is left as it is."""
    fusion, names = fusion.copy(), Names()
    stage_results(fusion)
    residence = Residence(fusion)
    nests = Nests(residence, Arguments(fusion, signature, names))
    elements = Elements(residence, nests, target)
    skip_hidden_tiles(elements)
    body = build_statements(elements)
    body = tightening.round_in_pairs(body, names)
    handovers = rings.Rings(nests)
    body = handovers.insert(body)
    roles = rings.roles_in(body)
    main, *helpers = (_lower_role(body, role, nests, bool(roles)) for role in ("", *roles))
    return finish_kernel(fusion, elements, handovers, main, helpers)


def _lower_role(body: Body, role: str, nests: Nests, has_roles: bool) -> Body:
    body = rings.of_role(body, role)
    body = pipelines.prefetch(body, nests.arguments.names)
    body = pipelines.overlap(body)
    body = tightening.unroll_register_loops(body)
    lanes = (ParallelType.TIDx,) if nests.block[0] % 32 == 0 else THREAD_TYPES
    body = tightening.unswitch(body, nests.variables_of(*lanes), nests.threads % 32 == 0)
    barrier = Call(f"sync_role<{nests.threads}>" if has_roles else "__syncthreads")
    return synchronise(body, barrier)
