"""Keys and values that lie in pools of pages. They are gathers, and nothing else knows of pages.

key[b, h, j] = pool[table[b, j // page_size], j % page_size, h]
"""

from __future__ import annotations

from fuser.errors import InputError
from fuser.frontend.batches import Pattern, View
from fuser.ir.graph.sources import counting
from fuser.ir.index.expr import MAX_EXTENT, Expr
from fuser.language import ops
from fuser.language.handles import Tensor, node_of, tensor_of
from fuser.scheduler.call import dense_strides

POOLS = ("key", "value")


def set_apart_pools(views: dict[str, View]) -> dict[str, View]:
    """Take out the table and the pools, and leave the shapes of what is gathered from them."""
    apart = {name: views.pop(name) for name in ("page_table", *POOLS)}
    table, key, value = (view.shape for view in apart.values())
    query = views["query"].shape
    if len(key) != 4 or len(value) != 4 or key[:2] != value[:2] or not key[1]:
        raise InputError(
            f"With page_table, key and value must be [pages, page size, heads, head size], with "
            f"equal pages of at least one key; not {key} and {value}."
        )
    if offsets := views.get("cu_seqlens_q"):
        if len(table) != 2 or offsets.shape != (table[0] + 1,):
            raise InputError(
                f"page_table has shape {table} and cu_seqlens_q {offsets.shape}, but B sequences "
                "need [B, most pages] and B + 1 offsets."
            )
    elif len(query) != 4 or len(table) != 2 or table[0] != query[0]:
        raise InputError(
            f"page_table must be [batch, most pages] and query [batch, heads, length, head size], "
            f"not {table} and {query}."
        )
    if table[1] * key[1] > MAX_EXTENT:
        raise InputError(f"page_table reaches {table[1] * key[1]} keys; the limit is {MAX_EXTENT}.")
    for name in POOLS:
        _, page_size, heads, size = apart[name].shape
        keys = table[1] * page_size
        shape = (keys, heads, size) if offsets else (table[0], heads, keys, size)
        views[name] = View(shape, tuple(dense_strides(shape)))
    return apart


def pattern_of_pool(pool: View) -> Pattern:
    _, page_size, heads, size = pool.shape
    return None, page_size, 1 if heads == 1 else None, size


def from_pages(pool: Tensor, table: Tensor, b: Tensor) -> Tensor:
    """[batch, heads, ..., keys, head size] in the rank of `b`, which numbers the sequences."""
    _, page_size, heads, size = (dimension.extent for dimension in node_of(pool).visible())

    def along(axis: int, extent: Expr) -> Tensor:
        return tensor_of(counting(node_of(pool).graph, extent, axis % b.ndim, b.ndim))

    j = along(-2, node_of(table).visible()[1].extent * page_size)
    page = ops.gather(table, [b, j // page_size.constant])
    return ops.gather(pool, [page, j % page_size.constant, along(1, heads), along(-1, size)])
