"""The refusals that every function on torch tensors shares."""

from collections.abc import Sequence

import torch

from fuser.errors import InputError


def check_tensor(name: str, tensor: object, dtypes: Sequence[torch.dtype]) -> torch.Tensor:
    if not isinstance(tensor, torch.Tensor):
        raise InputError(f"{name} must be a torch.Tensor, not {type(tensor).__name__}.")
    if tensor.dtype not in dtypes:
        raise InputError(
            f"{name} is {tensor.dtype}, but must be {' or '.join(map(str, dtypes))}. "
            f"Cast it with .to({dtypes[0]})."
        )
    if tensor.layout is not torch.strided or tensor.is_nested:
        raise InputError(f"{name} is sparse or nested. Pass a dense tensor.")
    return tensor
