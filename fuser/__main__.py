"""See fuser work, and check and time it on this machine."""

import argparse
import os
import platform
import signal
import sys
from collections.abc import Sequence
from pathlib import Path

import torch

from fuser.arch.targets import TARGETS
from fuser.benchmark import commands, rows
from fuser.benchmark.setting import Setting
from fuser.demo import demo
from fuser.errors import CompileError, FuserError
from fuser.runtime import cache, nvrtc


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m fuser", description=__doc__)
    parsers = parser.add_subparsers(dest="command", required=True)
    shown, _, check, bench = (
        parsers.add_parser(name, help=summary, description=summary)
        for name, summary in {
            "demo": "define attention, compile it, run it and check it",
            "info": "show the GPU, NVRTC, the targets and the cache",
            "check": "check results, and on a GPU time a few kernels",
            "bench": "time fuser against its peers on the GPU",
        }.items()
    )
    for command in (shown, check, bench):
        command.add_argument("--arch", choices=TARGETS, help="default: the GPU's, else sm_90a")
    for command in (check, bench):
        command.add_argument("--timeout", type=seconds, default=300, help="seconds for each row")
    bench.add_argument(
        "rows",
        nargs="*",
        help="groups, rows such as 'attention/*causal', or 'all'; "
        f"default: {' '.join(rows.MAIN_GROUPS)}",
    )
    bench.add_argument("--list", action="store_true", help="name the rows and run nothing")
    bench.add_argument("--inductor", action="store_true", help="add Inductor's max-autotune: slow")
    jobs = min(12, (os.cpu_count() or 1) // 2)
    bench.add_argument("--jobs", type=int, default=jobs, help="processes that compile side by side")
    bench.add_argument("--kernels", action="store_true", help="time each of fuser's kernels too")
    bench.add_argument("--json", type=Path, metavar="FILE.json", help="save the figures")
    bench.add_argument("--chart", type=Path, metavar="FILE.svg", help="save the chart")
    bench.add_argument(
        "--from",
        dest="saved",
        nargs="+",
        type=Path,
        metavar="FILE.json",
        help="show saved figures instead of measuring; needs no GPU",
    )
    return parser


def seconds(text: str) -> float:
    if not 0 < float(text) < 1e9:
        raise ValueError(text)
    return float(text)


def _info() -> bool:
    print(f"fuser    {Path(__file__).parent}")
    print(f"Python   {platform.python_version()}, torch {torch.__version__}")
    for gpu in map(torch.cuda.get_device_properties, range(torch.cuda.device_count())):
        size = f"{gpu.multi_processor_count} SMs, {gpu.total_memory / 2**30:.0f} GiB"
        print(f"GPU      {gpu.name}: sm_{gpu.major}{gpu.minor}, {size}")
    if not torch.cuda.device_count():
        cause = "torch finds none" if torch.version.cuda else "this torch is built without CUDA"
        print(f"GPU      none ({cause}); CPU tensors run on the PTX emulator")
    print(f"Cache    {cache.describe()}")
    try:
        print("NVRTC    {}.{}".format(*nvrtc.version()))
        has_nvrtc = True
    except CompileError as missing:
        print(f"NVRTC    {missing}")
        has_nvrtc = False
    default = Setting.here().target
    print("Targets")
    for name in TARGETS:
        facts = ["runs on the GPU" if Setting.here(name).on_gpu else "runs on the emulator"]
        facts += ["the default"] if name == default else []
        if has_nvrtc and not nvrtc.can_build(name):
            facts.append("no NVRTC here builds its cubins")
        print(f"  {name:9}{'; '.join(facts)}")
    return has_nvrtc


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    actions = {
        "demo": lambda: demo(options.arch, Setting.here(options.arch).on_gpu),
        "info": _info,
        "check": lambda: commands.check(options, Setting.here(options.arch)),
        "bench": lambda: commands.bench(
            options, Setting.here(options.arch, options.inductor, options.kernels)
        ),
    }
    try:
        return 0 if actions[options.command]() else 1
    except FuserError as error:
        print(f"{type(error).__name__}: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:  # as under `| head`
        sys.stdout = None
        return 128 + signal.SIGPIPE


if __name__ == "__main__":
    sys.exit(main())
