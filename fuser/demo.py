"""`python -m fuser demo`: attention from its definition to a checked result."""

import inspect
import tempfile
import textwrap
import time
from pathlib import Path

import torch

import fuser
from fuser import ops

_HEADS, _LENGTH, _HEAD_SIZE = 2, 200, 64
_SCHEDULE_LINES = 16
_TOLERANCE = 2e-3


def attention() -> fuser.Fusion:
    with fuser.Fusion() as fusion:
        q, k, v = (fusion.input([None, None, _HEAD_SIZE], torch.float16, name) for name in "qkv")
        scores = ops.matmul(q, ops.permute(k, [0, 2, 1])).named("scores")
        p = ops.cast(ops.softmax(scores * _HEAD_SIZE**-0.5, -1), torch.float16).named("p")
        fusion.output(ops.cast(ops.matmul(p, v), torch.float16).named("out"))
    return fusion


def demo(arch: str | None, on_gpu: bool) -> bool:
    """Returns whether the result agrees with torch's."""
    fusion = attention()
    _section("Attention, defined from ordinary operations", inspect.getsource(attention))
    torch.manual_seed(0)
    inputs = torch.randn(3, _HEADS, _LENGTH, _HEAD_SIZE).half()
    executor = f"the {torch.cuda.get_device_name()}" if on_gpu else "the PTX emulator (no GPU)"
    print(f"Compiling, and running {_HEADS} heads of {_LENGTH} tokens on {executor}...\n")
    start = time.perf_counter()
    with fuser.record() as launched:
        out = fuser.compile(fusion, arch=arch)(*inputs.to("cuda" if on_gpu else "cpu")).cpu()
    seconds = time.perf_counter() - start

    folder = Path(tempfile.mkdtemp(prefix="fuser-demo-"))
    for number, kernel in enumerate(launched, 1):
        _show(kernel, f"Kernel {number} of {len(launched)}", folder)
    expected = torch.nn.functional.scaled_dot_product_attention(*inputs.double())
    error = (out - expected).abs().max().item()
    print(f"Compiled and ran on {executor} in {seconds:.1f} s.")
    print(f"Greatest error against torch in float64: {error:.1e} (allowed: {_TOLERANCE:.0e}).")
    return error < _TOLERANCE


def _show(kernel: fuser.Kernel, title: str, folder: Path) -> None:
    schedule, cuda = folder / f"{kernel.name}.py", folder / f"{kernel.name}.cu"
    schedule.write_text(kernel.schedule)
    cuda.write_text(kernel.cuda)
    lines = kernel.schedule.partition("def schedule(fusion):\n")[2].splitlines()
    start = textwrap.dedent("\n".join(lines[:_SCHEDULE_LINES]))
    _section(f"{title} was scheduled by {len(lines)} lines of primitives, starting with", start)
    _section(
        f"{title}, for {kernel.arch}",
        f"{kernel.registers} registers a thread, {kernel.shared_bytes} bytes of shared memory\n"
        f"The schedule, to edit and run:  {schedule}\n"
        f"The CUDA:                       {cuda}",
    )


def _section(title: str, text: str) -> None:
    print(f"{title}:\n{textwrap.indent(text.rstrip(), '    ')}\n", flush=True)
