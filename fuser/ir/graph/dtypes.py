"""The types that a tensor may have."""

import torch

from fuser.errors import DefinitionError

HALF_TYPES = (torch.float16, torch.bfloat16)
FLOAT_TYPES = (*HALF_TYPES, torch.float32)
DTYPES = (*FLOAT_TYPES, torch.int64, torch.int32, torch.int8, torch.uint8, torch.bool)


def check_dtype(dtype: object) -> None:
    if dtype not in DTYPES:
        raise DefinitionError(
            f"{dtype} is not a supported type. Choose one of: {', '.join(map(str, DTYPES))}."
        )
