"""Which MMA multiplies each product of a kernel, and what its format asks of the tiles."""

from __future__ import annotations

import torch

from fuser.arch.mma import MMAS, Issuer, Mma
from fuser.arch.targets import Target
from fuser.ir.algebra.scales import has_scales_for
from fuser.ir.graph.dtypes import FLOAT8_TYPES
from fuser.ir.graph.operations import Reduce
from fuser.ir.graph.records import Node
from fuser.scheduler.kinds import is_product
from fuser.scheduler.tiled.structure import Operand, Structure

_WIDEST_RUN = 192  # columns, whose sums fit the registers twice


def _operation(product: Node) -> Reduce:
    assert isinstance(product.operation, Reduce)
    return product.operation


def format_of(product: Node) -> torch.dtype:
    return product.producers[0].dtype


def _takes(mma: Mma, product: Node) -> bool:
    operation, dtype = _operation(product), format_of(product)
    if mma.scale_block:
        return has_scales_for(mma, product) and not is_in_pairs(product)
    must_be_exact = dtype is torch.float32 and not operation.takes_tf32
    has_runs = operation.run and mma.sums_in_tensor_memory
    is_of_format = dtype in mma.formats and mma.is_exact == must_be_exact
    return is_of_format and mma.is_in_pairs == is_in_pairs(product) and not has_runs


def is_in_pairs(product: Node) -> bool:
    """Whether it multiplies FP8 that was made of another product's sums."""
    if format_of(product) not in FLOAT8_TYPES:
        return False
    return any(map(is_product, product.graph.live.ancestors(product) - {product}))


def mma_for(like: Mma, product: Node) -> Mma:
    """The one for this product's format, that the same threads issue."""
    return next(x for x in (like, *MMAS[::-1]) if x.issuer is like.issuer and _takes(x, product))


def best_mmas(target: Target, structure: Structure) -> dict[Issuer, Mma]:
    """Of the first product, for each kind of issuer that can multiply all. The best comes last."""

    def can_multiply(mma: Mma, product: Node) -> bool:
        # Other formats do not lay their A out as sums are.
        is_tf32 = mma.element_bytes == 4 and not mma.is_asynchronous
        follows_sums = mma.element_bytes == 2 or is_tf32 or mma.is_in_pairs
        return _takes(mma, product) and (product in structure.firsts or follows_sums)

    def serves_all(issuer: Issuer) -> bool:
        mmas = [mma for mma in target.mmas if mma.issuer is issuer]
        return all(any(can_multiply(x, product) for x in mmas) for product in structure.products)

    return {
        x.issuer: x for x in target.mmas if _takes(x, structure.firsts[0]) and serves_all(x.issuer)
    }


def is_in_runs(tensor: Node) -> bool:
    """Whether it is a product that is summed in runs with any MMA."""
    return isinstance(tensor.operation, Reduce) and tensor.operation.run > 0


def longest_run(like: Mma, product: Node) -> int:
    return _operation(product).longest_run(mma_for(like, product))


def run_columns(columns: int) -> int:
    """Of the part of a tile that a warpgroup multiplies at once, if it sums in runs."""
    return columns if columns <= _WIDEST_RUN else columns // 2


def must_be_k_major(operand: Operand) -> bool:
    """For an MMA that reads it in shared memory."""
    return not operand.in_registers and format_of(operand.products[0]).itemsize != 2
