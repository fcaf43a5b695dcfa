"""`python -m fuser check` and `bench`: run rows or read them back, then show and save them."""

import argparse
import shutil
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing

import torch
from tqdm import tqdm

from fuser.benchmark import chart, results, rows, runner, table
from fuser.benchmark.outputs import Output
from fuser.benchmark.results import Figures, Result
from fuser.benchmark.setting import Setting
from fuser.errors import InputError
from fuser.runtime import nvrtc

_TIMED_BY_CHECK = ("matmul/4096x4096x4096-TN", "fusion/bias-gelu", "attention/4x16x4096x128")


def check(options: argparse.Namespace, setting: Setting) -> bool:
    names = list(rows.CHECKS)
    if setting.on_gpu:
        names += rows.select(_TIMED_BY_CHECK)
    figures = _no_figures_yet(setting)
    with closing(runner.run(names, setting, options.timeout)) as measured:
        _tabulate(figures, measured, has_times=setting.on_gpu)
    return _conclude(figures)


def bench(options: argparse.Namespace, setting: Setting) -> bool:
    saved = results.read(options.saved) if options.saved else None
    default = ["all"] if saved or options.list else rows.MAIN_GROUPS
    names = rows.select(options.rows or default, saved.rows if saved else rows.ROWS)
    if options.list:
        print("\n".join(names))
        return True
    if options.chart and all(rows.group_of(name) in rows.PEERLESS_GROUPS for name in names):
        raise InputError("None of these rows has a peer to chart. Add others, or drop --chart.")
    kinds = [(options.json, ".json", results.to_json), (options.chart, ".svg", chart.svg)]
    outputs = [Output(*kind) for kind in kinds if kind[0]]
    if saved:
        figures = Figures(saved.executor, saved.setting)
        _tabulate(figures, [(name, saved.rows[name]) for name in names], outputs)
    else:
        figures = _measure(names, setting, options, outputs)
    if saved or not figures.failures:
        for output in outputs:
            output.finish()
    else:
        _point_to_drafts(outputs)
    print(chart.text(figures.rows, shutil.get_terminal_size().columns))
    return _conclude(figures)


def _measure(
    names: list[str], setting: Setting, options: argparse.Namespace, outputs: list[Output]
) -> Figures:
    if not setting.on_gpu and any(rows.group_of(name) != "growth" for name in names):
        raise InputError(
            f"The benchmark needs a GPU that runs {setting.target}, and torch finds "
            "none. `python -m fuser check` checks results on the emulator."
        )
    figures = _no_figures_yet(setting)
    try:
        with closing(runner.run(names, setting, options.timeout, options.jobs)) as measured:
            _tabulate(figures, measured, outputs)
    except KeyboardInterrupt:
        _point_to_drafts(outputs if figures.rows else [])
        raise
    return figures


def _no_figures_yet(setting: Setting) -> Figures:
    facts = [setting.target, str(setting.dtype).removeprefix("torch.")]
    facts += [f"torch {torch.__version__}", "NVRTC {}.{}".format(*nvrtc.version())]
    if not setting.on_gpu:
        return Figures("PTX emulator", ", ".join(facts))
    facts.append(f"cuDNN {torch.backends.cudnn.version()}")
    return Figures(torch.cuda.get_device_name(), ", ".join(facts))


def _tabulate(
    figures: Figures,
    arriving: Iterable[tuple[str, Result]],
    outputs: Sequence[Output] = (),
    has_times: bool = True,
) -> None:
    """Add each row to the figures, the drafts and the printed table as it arrives."""

    def kept() -> Iterator[tuple[str, Result]]:
        for name, result in arriving:
            figures.rows[name] = result
            for output in outputs:
                output.update(figures)
            yield name, result

    heading = table.HEADING if has_times else "No GPU runs this target, so nothing is timed.\n"
    print(f"{figures}\n{heading}", flush=True)
    for line in table.lines(kept()):
        with tqdm.external_write_mode():
            print(line, flush=True)


def _point_to_drafts(outputs: Sequence[Output]) -> None:
    for output in outputs:
        print(
            f"{output.path} is untouched; this run's rows are in {output.draft}.", file=sys.stderr
        )


def _conclude(figures: Figures) -> bool:
    count = len(figures.rows)
    print(f"Rows that ran and were right: {count - figures.failures} of {count}.")
    return not figures.failures
