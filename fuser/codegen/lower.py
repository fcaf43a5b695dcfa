"""The lowering, from top to bottom. It sees tensors, axes, memory types and instructions."""

from __future__ import annotations

from fuser.arch.targets import Target
from fuser.codegen import pipelines, rings, roles, tensor_memory, tightening
from fuser.codegen.arguments import Arguments, Names
from fuser.codegen.elements import Elements
from fuser.codegen.interface import Lowered, Signature
from fuser.codegen.kernel import finish_kernel
from fuser.codegen.kernel_ir import Body
from fuser.codegen.nests import Nests
from fuser.codegen.residence import Residence, stage_results
from fuser.codegen.skipping import skip_hidden_tiles
from fuser.codegen.statements import build_statements
from fuser.codegen.synchronisation import synchronise
from fuser.codegen.tile_queue import TileQueue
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
    body = tensor_memory.hand_over(body, elements, handovers)
    helpers = roles.roles_in(body)
    bodies = {role: roles.of_role(body, role) for role in ("", *helpers)}
    if helpers and nests.persistent and nests.persistent.kind is ParallelType.Queue:
        queue = TileQueue(handovers, helpers)
        bodies = {role: queue.apply(body, role) for role, body in bodies.items()}
    if nests.teams > 1:
        bodies[""] = roles.deal_tiles(bodies[""], handovers)
    main, *others = (_lower_role(body, nests, bool(helpers)) for body in bodies.values())
    if any(tensor._takes_turns for tensor in nests.tensors):
        main = roles.take_turns(main, nests)
    main = tensor_memory.finish_main(main, elements, handovers, bool(helpers))
    return finish_kernel(fusion, elements, handovers, main, others)


def _lower_role(body: Body, nests: Nests, has_helpers: bool) -> Body:
    body = pipelines.prefetch(body, nests.arguments.names)
    body = pipelines.overlap(body)
    body = tightening.unroll_register_loops(body)
    body = tightening.renew_register_operands(body)
    lanes = (ParallelType.TIDx,) if nests.block[0] % 32 == 0 else THREAD_TYPES
    body = tightening.unswitch(body, nests.variables_of(*lanes), nests.threads % 32 == 0)
    return synchronise(body, roles.role_barrier(nests, has_helpers))
