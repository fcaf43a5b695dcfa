"""python -m fuser: see it work, and check and time it on this machine."""

import argparse
import dataclasses
import json
import os
import sys
from collections.abc import Sequence

import torch

from fuser.arch.targets import TARGETS, Target
from fuser.benchmark import rows, runner
from fuser.benchmark.contest import Result, Setting
from fuser.demo import demo
from fuser.errors import FuserError, InputError
from fuser.runtime import cache, nvrtc
from fuser.runtime.emulation import Emulator
from fuser.runtime.gpu import gpu_numbered, runs

_TIMED_BY_CHECK = ("matmul/4096x4096x4096-TN", "fusion/bias-gelu", "attention/4x16x4096x128")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m fuser", description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("info", help="show the GPU, NVRTC, the targets and the cache")
    shown = commands.add_parser("demo", help="define attention, compile it, run it and check it")
    check = commands.add_parser("check", help="check results, and on a GPU time a few kernels")
    bench = commands.add_parser("bench", help="time fuser against its peers on the GPU")
    for command in (shown, check, bench):
        command.add_argument("--arch", choices=TARGETS, help="default: the GPU's, else sm_90a")
    for command in (check, bench):
        command.add_argument("--timeout", type=float, default=120, help="seconds for each row")
    bench.add_argument(
        "rows",
        nargs="*",
        default=rows.MAIN_GROUPS,
        help="groups, rows such as 'attention/*causal', or 'all'; "
        f"default: {' '.join(rows.MAIN_GROUPS)}",
    )
    bench.add_argument("--list", action="store_true", help="name the rows and run nothing")
    bench.add_argument("--inductor", action="store_true", help="add Inductor's max-autotune: slow")
    bench.add_argument("--json", type=argparse.FileType("w"), help="also write the figures here")
    jobs = min(12, (os.cpu_count() or 1) // 2)
    bench.add_argument("--jobs", type=int, default=jobs, help="processes that compile beforehand")
    return parser


def _gpu_runs(arch: str | None) -> bool:
    if not torch.cuda.is_available():
        return False
    return arch is None or runs(gpu_numbered(0).capability, TARGETS[arch])


def _target(arch: str | None) -> Target:
    if arch:
        return TARGETS[arch]
    return (gpu_numbered(0) if _gpu_runs(None) else Emulator()).default_target()


def _setting(arch: str | None) -> Setting:
    dtype = torch.bfloat16 if _target(arch).has_bfloat16 else torch.float16
    return Setting("cuda" if _gpu_runs(arch) else "cpu", dtype, arch)


def _describe(setting: Setting) -> str:
    facts = [_target(setting.arch).name, str(setting.dtype), f"torch {torch.__version__}"]
    facts.append("NVRTC {}.{}".format(*nvrtc.version()))
    if setting.device == "cpu":
        return ", ".join(["PTX emulator", *facts])
    cudnn = f"cuDNN {torch.backends.cudnn.version()}"
    return ", ".join([torch.cuda.get_device_name(), *facts, cudnn])


def _info() -> bool:
    gpus = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
    print(f"torch    {torch.__version__}")
    print(f"GPU      {', '.join(gpus) or 'none: CPU tensors run on the PTX emulator'}")
    print(f"Cache    {cache.directory()}")
    print("NVRTC    {}.{}".format(*nvrtc.version()))
    print("Targets")
    for name in TARGETS:
        facts = ["runs on the GPU" if _gpu_runs(name) else "runs on the emulator"]
        facts += ["the default"] if name == _target(None).name else []
        facts += [] if nvrtc.can_build(name) else ["this NVRTC builds no cubin for it"]
        print(f"  {name:9}{'; '.join(facts)}")
    return True


def _check(options: argparse.Namespace) -> bool:
    setting, names = _setting(options.arch), list(rows.CHECKS)
    print(_describe(setting), flush=True)
    if setting.device == "cuda":
        names += rows.select(_TIMED_BY_CHECK)
    else:
        print("No GPU runs this target, so nothing is timed.")
    return _conclude(runner.run(names, setting, options.timeout))


def _bench(options: argparse.Namespace) -> bool:
    names = rows.select(options.rows)
    if options.list:
        print("\n".join(names))
        return True
    setting = dataclasses.replace(_setting(options.arch), with_inductor=options.inductor)
    if setting.device == "cpu":
        raise InputError(
            f"The benchmark needs a GPU that runs {_target(options.arch).name}, and torch finds "
            "none. `python -m fuser check` checks results on the emulator."
        )
    print(f"{_describe(setting)}\nA ratio is the fastest peer's time over fuser's.", flush=True)
    results = runner.run(names, setting, options.timeout, options.jobs)
    if options.json:
        figures = {name: dataclasses.asdict(result) for name, result in results.items()}
        with options.json:
            json.dump({"setting": _describe(setting), "rows": figures}, options.json, indent=1)
    return _conclude(results)


def _conclude(results: dict[str, Result]) -> bool:
    failed = sum(result.has_failed for result in results.values())
    print(f"Rows that ran and were right: {len(results) - failed} of {len(results)}.")
    return not failed


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    commands = {
        "info": _info,
        "demo": lambda: demo(options.arch, _gpu_runs(options.arch)),
        "check": lambda: _check(options),
        "bench": lambda: _bench(options),
    }
    try:
        return 0 if commands[options.command]() else 1
    except FuserError as error:
        print(f"{type(error).__name__}: {error}", file=sys.stderr)
        return 1


if __name__ == "__main__":
    sys.exit(main())
