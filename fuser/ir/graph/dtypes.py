"""The types that a tensor may have."""

import torch

from fuser.errors import DefinitionError

# Arithmetic on FP8 gives a wider type, so an FP8 tensor always holds its value exactly.
FLOAT8_TYPES = (torch.float8_e4m3fn, torch.float8_e5m2)
HALF_TYPES = (torch.float16, torch.bfloat16)
NARROW_TYPES = (*FLOAT8_TYPES, *HALF_TYPES)
FLOAT_TYPES = (*HALF_TYPES, torch.float32)
FACTOR_TYPES = (*FLOAT_TYPES, *FLOAT8_TYPES, torch.int8)
DTYPES = (*FACTOR_TYPES, torch.int64, torch.int32, torch.uint8, torch.bool)


def promote_types(a: torch.dtype, b: torch.dtype) -> torch.dtype:
    """As in torch, which has no rule for FP8. Both 16-bit types hold every FP8 value."""
    if a is b or not (a in FLOAT8_TYPES or b in FLOAT8_TYPES):
        return a if a is b else torch.promote_types(a, b)
    return next((dtype for dtype in (a, b) if dtype in HALF_TYPES), torch.float32)


def for_arithmetic(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype in FLOAT8_TYPES else dtype


def check_dtype(dtype: object) -> None:
    if dtype not in DTYPES:
        raise DefinitionError(
            f"{dtype} is not a supported type. Choose one of: {', '.join(map(str, DTYPES))}."
        )
