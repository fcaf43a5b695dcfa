"""The backend's own options, and the settings of Inductor and torch that it must not override."""

from __future__ import annotations

import logging
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch._inductor import config

from fuser.errors import InputError

_log = logging.getLogger("fuser.backend")

# Under each of these values Inductor promises a result that a kernel of ours would not give.
_INDUCTOR_PROMISES = {
    "emulate_precision_casts": True,
    "eager_numerics.division_rounding": True,
    "eager_numerics.disable_ftz": True,
    "eager_numerics.use_pytorch_libdevice": True,
    "triton.codegen_upcast_to_fp32": False,
    "batch_invariant": True,
    "fallback_by_default": True,
}
# False asks that no product's sum be split, and the planner splits deep ones.
_SPLITS_OF_K = (
    "allow_fp16_reduced_precision_reduction_split_k",
    "allow_bf16_reduced_precision_reduction_split_k",
)


class Options(NamedTuple):
    emulates: bool
    report: Callable[[str], object]
    inductor: dict[str, Any]  # what the mode and the other options change in its config
    objection: str | None  # why nothing may be taken
    rounds_saved: bool  # the forward pass must read a saved tensor as the backward pass will

    def setting(self, name: str) -> Any:
        """Inductor's, as this compilation has it."""
        return _setting(self.inductor, name)


def checked_options(mode: str | None, given: dict[str, Any] | None) -> Options:
    others = dict(given or {})
    emulates, report = others.pop("emulate", False), others.pop("report", _log.info)
    if not isinstance(emulates, bool):
        raise InputError(f'The option "emulate" is True or False, not {emulates!r}.')
    if not callable(report):
        raise InputError(
            f'The option "report" is a function of each line, such as print; not {report!r}.'
        )
    if unknown := sorted(set(others) - set(torch._inductor.list_options())):
        raise InputError(
            f'Unknown options {unknown}. fuser takes "emulate" and "report", and passes on those '
            "of torch._inductor.list_options()."
        )
    inductor = torch._inductor.list_mode_options(mode or "default") | others
    rounds_saved = bool(_setting(inductor, "emulate_precision_casts_on_saved_tensors"))
    return Options(emulates, report, inductor, _objection(inductor), rounds_saved)


def _setting(changes: dict[str, Any], name: str) -> Any:
    """None for a setting that this version of torch lacks."""
    if name in changes:
        return changes[name]
    found: Any = config
    for part in name.split("."):
        found = getattr(found, part, None)
    return found


def _objection(changes: dict[str, Any]) -> str | None:
    for name, value in _INDUCTOR_PROMISES.items():
        if _setting(changes, name) == value:
            return f"{name}={value} asks for numerics that only Inductor gives"
    for name in _SPLITS_OF_K:
        if not getattr(torch.backends.cuda.matmul, name):
            return f"{name}=False asks for numerics that only Inductor gives"
    return None
