"""The types that a tensor may have."""

import torch

from fuser.errors import DefinitionError

# Arithmetic on FP8 gives a wider type, so an FP8 tensor always holds its value exactly.
FLOAT8_TYPES = (torch.float8_e4m3fn, torch.float8_e5m2)
E8M0 = torch.float8_e8m0fnu  # powers of two, for scales. Its least, 2 ** -127, stands in for 0.
FLOAT4_PAIR = torch.float4_e2m1fn_x2  # it can only be moved, unpacked, or a product's factor
HALF_TYPES = (torch.float16, torch.bfloat16)
NARROW_TYPES = (*FLOAT8_TYPES, *HALF_TYPES)
FLOAT_TYPES = (*HALF_TYPES, torch.float32)
FACTOR_TYPES = (*FLOAT_TYPES, *FLOAT8_TYPES, torch.int8)
DTYPES = (*FACTOR_TYPES, E8M0, FLOAT4_PAIR, torch.int64, torch.int32, torch.uint8, torch.bool)


def promote_types(a: torch.dtype, b: torch.dtype) -> torch.dtype:
    """As in torch, which has no rule for FP8. Both 16-bit types hold every FP8 value."""
    if a is not b and FLOAT4_PAIR in (a, b):
        raise packed_error(f"A mixture of {a} and {b}")
    if a is not b and E8M0 in (a, b):
        return torch.bfloat16 if torch.bfloat16 in (a, b) else torch.float32
    if a is b or not (a in FLOAT8_TYPES or b in FLOAT8_TYPES):
        return a if a is b else torch.promote_types(a, b)
    return next((dtype for dtype in (a, b) if dtype in HALF_TYPES), torch.float32)


def for_arithmetic(dtype: torch.dtype) -> torch.dtype:
    if dtype is FLOAT4_PAIR:
        raise packed_error("Arithmetic")
    return torch.float32 if dtype in (*FLOAT8_TYPES, E8M0) else dtype


def packed_error(subject: str) -> DefinitionError:
    return DefinitionError(
        f"{subject} is not defined for {FLOAT4_PAIR}, which holds two numbers in each element. "
        "ops.unpack gives them."
    )


def check_dtype(dtype: object) -> None:
    if dtype not in DTYPES:
        raise DefinitionError(
            f"{dtype} is not a supported type. Choose one of: {', '.join(map(str, DTYPES))}."
        )
