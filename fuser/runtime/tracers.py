"""Whether torch is recording a call. Of a launch, a trace would hold only its empty results."""

from __future__ import annotations

from collections.abc import Callable

import torch

# A torch without TorchScript's tracer lacks the name, and is never tracing.
is_jit_tracing: Callable[[], bool] = getattr(torch._C, "_is_tracing", lambda: False)
dispatch_modes: Callable[[], int] = torch._C._len_torch_dispatch_stack
