"""The lowering, from top to bottom. It sees tensors, axes, memory types and instructions."""

from __future__ import annotations

from fuser.arch.targets import Target
from fuser.codegen.analysis.arguments import Arguments
from fuser.codegen.analysis.elements import Elements
from fuser.codegen.analysis.emptiness import idle_tensors, relax_schedule
from fuser.codegen.analysis.nests import Nests
from fuser.codegen.analysis.residence import Residence, stage_results
from fuser.codegen.analysis.skipping import skip_hidden_tiles
from fuser.codegen.cuda.kernel import print_kernel
from fuser.codegen.instructions.wgmma import renew_register_operands
from fuser.codegen.interface import Lowered, Signature
from fuser.codegen.kernel_ir import MAIN, Body
from fuser.codegen.names import Names
from fuser.codegen.passes import crowding, roles, tensor_memory
from fuser.codegen.passes.flags import pack_flags
from fuser.codegen.passes.forgetting import forget_addresses
from fuser.codegen.passes.last_step import shorten_last_steps
from fuser.codegen.passes.long_rows import shorten_long_rows
from fuser.codegen.passes.near_zero import branch_on_sizes
from fuser.codegen.passes.overlapping import overlap
from fuser.codegen.passes.pacing import keep_pace
from fuser.codegen.passes.pairing import round_in_pairs
from fuser.codegen.passes.pools import hand_on_pools
from fuser.codegen.passes.prefetching import prefetch
from fuser.codegen.passes.rings import Rings
from fuser.codegen.passes.segments import Segments
from fuser.codegen.passes.setting_up import define_indices, set_up
from fuser.codegen.passes.stream_k import share_steps
from fuser.codegen.passes.synchronisation import synchronise
from fuser.codegen.passes.tidying import tidy
from fuser.codegen.passes.tile_queue import draw_tiles
from fuser.codegen.passes.turns import take_turns
from fuser.codegen.passes.unrolling import unroll_register_loops
from fuser.codegen.passes.unswitching import unswitch
from fuser.codegen.passes.warming import warm_the_cache
from fuser.codegen.statements import build_statements
from fuser.codegen.work import estimate_work
from fuser.errors import ScheduleError
from fuser.ir.algebra.rates import scale_sigmoids_once
from fuser.ir.algebra.rounding import round_before_shifts
from fuser.ir.graph.enums import THREAD_TYPES, ParallelType
from fuser.ir.graph.records import Graph
from fuser.ir.graph.segments import beyond_one_kernel


def lower(graph: Graph, signature: Signature, target: Target) -> Lowered:
    """CUDA for a scheduled fusion, which is left as it is."""
    graph, names = graph.copy(), Names()
    if reason := beyond_one_kernel(graph):
        raise ScheduleError(reason)
    round_before_shifts(graph)
    scale_sigmoids_once(graph)
    stage_results(graph)
    residence = Residence(graph)
    arguments = Arguments(graph, signature, names)
    idle = idle_tensors(graph, arguments)
    relax_schedule(graph, idle)
    nests = Nests(residence, arguments)
    elements = Elements(residence, nests, target)
    skip_hidden_tiles(elements)

    body, exchanges = build_statements(elements, idle)
    body = branch_on_sizes(body, names)
    body = round_in_pairs(body, names)
    rings = Rings(nests)
    for exchange in exchanges:
        rings.counters.append(exchange.counter)
        rings.setup += exchange.setup
    body = rings.insert(body)
    body = tensor_memory.hand_over(body, elements, rings)

    # From here, each role has its own copy of the loops.
    bodies = roles.separate(body)
    segments = Segments(elements)
    bodies = draw_tiles(bodies, rings, segments)
    bodies = share_steps(bodies, elements)
    bodies = keep_pace(bodies, elements, rings)
    bodies[MAIN] = roles.deal_tiles(bodies[MAIN], rings)
    helpers = {role: _lower_role(body, nests, len(bodies) > 1) for role, body in bodies.items()}
    main = take_turns(helpers.pop(MAIN), nests)
    main = shorten_last_steps(main)
    main = tensor_memory.finish_main(main, elements, rings, bool(helpers))
    main = crowding.restrain_sweeps(main, nests)
    main = crowding.part_fetches(main, nests)
    main = crowding.part_wide_loads(main, nests)
    main = crowding.part_patches(main)
    main = crowding.part_exact_products(main)
    main = forget_addresses(main, nests)
    work = estimate_work(nests, main, helpers.values())

    body, threads = roles.side_by_side(main, helpers, elements, crowding.is_roomy(main))
    body = set_up(body, elements, rings)
    body = tidy(body)
    body = shorten_long_rows(body, elements)
    body = segments.look_up(body)
    body = define_indices(body, nests)
    return print_kernel(graph, body, elements, threads, work)


def _lower_role(body: Body, nests: Nests, has_helpers: bool) -> Body:
    body = prefetch(body, nests.arguments.names)
    body = overlap(body)
    body = hand_on_pools(body)
    body = warm_the_cache(body)
    body = unroll_register_loops(body)
    body = pack_flags(body)
    body = renew_register_operands(body)
    lanes = (ParallelType.TIDx,) if nests.block[0] % 32 == 0 else THREAD_TYPES
    body = unswitch(body, nests.variables_of(*lanes), nests.threads % 32 == 0)
    return synchronise(body, roles.role_barrier(nests, has_helpers))
