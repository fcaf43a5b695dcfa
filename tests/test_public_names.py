"""Every name here is kept for good, so adding one is a decision. The manual describes them all."""

import re
from pathlib import Path

import pytest
import torch

import fuser
from fuser import scheduler

ROOT = Path(__file__).parents[1]


def objects():
    fusion = fuser.Fusion()
    x = fusion.input([4], torch.float32)
    fusion.output(x * 2)
    program = fuser.compile(fusion)
    builder = scheduler.MmaBuilder(fuser.MmaMacro.Ampere_16_8_16, scheduler.MatMulTileOptions())
    return {
        "Fusion": fusion,
        "Tensor": x,
        "LoopAxis": x.axis(0),
        "Program": program,
        "Plan": (plan := program.plan(torch.ones(4))),
        "PlannedKernel": plan.kernels[0],
        "Config": plan.kernels[0].config,
        "Fused": fuser.fuse(torch.neg),
        "Kernel": program.kernels(torch.ones(4))[0],
        "MmaBuilder": builder,
        "MmaMacro": fuser.MmaMacro.Ampere_16_8_16,
        "MmaOptions": fuser.MmaOptions(fuser.MmaMacro.Ampere_16_8_16),
    }


MODULES = {"fuser": fuser, "ops": fuser.ops, "scheduler": scheduler}
PUBLIC = {
    "fuser": """
        CompileError Config DefinitionError EmulationError FuserError Fusion InputError Kernel
        LoadStoreOp MemoryType MmaLayout MmaMacro MmaOptions Operand ParallelType Plan
        ScheduleError Swizzle attention building_for compile fuse grad linear_cross_entropy
        grouped_matmul matmul ops
        record scheduler""",
    "ops": """
        abs add argmax argmin broadcast cast cat ceil clamp cos detach div einsum eq erf exp
        exp2 expm1 floor fused_multiply_sum gather ge gelu grouped_matmul gt iota isnan
        layer_norm le linear log log1p log2 logsumexp lt matmul max maximum mean min minimum mul
        ne neg permute pow reciprocal relu rms_norm rsqrt segment_lengths segments sigmoid silu
        sin size slice softmax sqrt stack sub sum tanh uniform unpack unsegment view where""",
    "scheduler": """
        GemmTile MatMulTileOptions MatmulParams MmaBuilder schedule_attention
        schedule_contiguous_vector_load schedule_matmul schedule_warp_tile_with_no_reduction
        schedule_warp_tile_with_reduction""",
    "Fusion": "copy extent input inputs name output outputs scalar tensors",
    "Tensor": """
        accumulate apply_mma_swizzle axes axis bound cache_after cache_before circular_buffer
        compute_at configure_mma consumers copy_with double_buffer dtype duplicate
        evict_first fusion hoist_scale hold_scales inline_at is_input is_output keep_pace merge
        name named ndim overlap producers propagate reorder reverse rfactor roll run_after
        set_memory_type set_storage shape specialize split start_from swizzle take_scales
        take_turns visit""",
    "LoopAxis": "extent is_broadcast is_reduction number parallel_type parallelize tensor",
    "Program": "backward_plan kernels plan launches",
    "Plan": "kernels saved_bytes scratch_bytes load save with_kernel",
    "PlannedKernel": "blocks config estimated_us name",
    "Config": "cluster groups split stages stream_k tile vector",
    "Fused": "backward_plan kernels launches plan",
    "Kernel": "arch built_for cubin cuda in_workspace log name ptx registers schedule shared_bytes "
    "spill_bytes",
    "MmaBuilder": "accumulator_tv build configure_mma layout ld_matrix operand",
    "MmaMacro": "family name shape value",
    "MmaOptions": "layout macro operand",
}


def test_these_are_all_the_public_names():
    found = {name: set(module.__all__) for name, module in MODULES.items()}
    for name, example in objects().items():
        found[name] = {attribute for attribute in dir(example) if not attribute.startswith("_")}
    assert found == {name: set(words.split()) for name, words in PUBLIC.items()}


@pytest.mark.parametrize("owner", PUBLIC)
def test_the_manual_mentions_each(owner):
    manual = "".join(page.read_text() for page in (ROOT / "docs").glob("*.md"))
    quoted = " ".join(re.findall(r"`[^`]+`", re.sub(r"(?s)```.*?```", "", manual)))
    assert set(PUBLIC[owner].split()) - {"value"} <= set(re.findall(r"\w+", quoted))
