"""An unscheduled graph's results by torch, in float64, with the roundings that it promises."""

import torch

from fuser.ir.graph.axes import Kind
from fuser.ir.graph.operations import (
    Collected,
    Extent,
    Gather,
    Iota,
    Pointwise,
    Reduce,
    Scatter,
    Slice,
    View,
    dimensions_in_memory,
)
from fuser.ir.graph.records import Use

_OTHER_NAMES = {"and": "bitwise_and", "or": "bitwise_or", "not": "bitwise_not"}
_OTHER_NAMES |= {
    "rounded_mul": "mul",
    "rounded_div": "div",
    "rarely": "where",
    "coarse_tanh": "tanh",
}


def _widened(x, working):
    return x.to(working) if x.is_floating_point() else x


def _lined_up(value, dims, rank):
    """Dimension d of the value becomes dims[d]. Those that become none have one element."""
    value = value[tuple(0 if dim is None else slice(None) for dim in dims)]
    kept = [dim for dim in dims if dim is not None]
    value = value.permute(sorted(range(len(kept)), key=kept.__getitem__))
    return value[tuple(slice(None) if dim in kept else None for dim in range(rank))]


def _gathered(table, dims, indices, shape):
    places, valid, indices = [], torch.tensor(True), iter(indices)
    for dim, size in zip(dims, table.shape, strict=True):
        place = next(indices) if dim is None else _lined_up(torch.arange(size), [dim], len(shape))
        valid = valid & (place >= 0) & (place < size)
        places.append(place.clamp(0, size - 1).long())
    if not table.numel():
        return table.new_zeros(())
    return torch.where(valid, table[tuple(places)], torch.zeros((), dtype=table.dtype))


def evaluate(graph, inputs, working=torch.float64, rounds=True):
    """Op by op, in the `working` type. Unless it `rounds`, nothing is ever narrower than that."""

    def rounded(x, dtype):
        return x.to(dtype if rounds or not dtype.is_floating_point else working)

    inputs = [torch.as_tensor(x) for x in inputs]
    sizes = {symbol.name: inputs[i].shape[dim] for symbol, (i, dim) in graph.symbols.items()}
    assert all(a.evaluate(sizes) == b.evaluate(sizes) for a, b, _ in graph.constraints)
    values = {t: _widened(x.cpu(), working) for t, x in zip(graph.inputs, inputs, strict=True)}
    for tensor in graph.live.order:
        shape = [d.extent.evaluate(sizes) for d in tensor.space.dimensions]
        if not tensor.is_input:
            values[tensor] = _value(tensor, shape, values, sizes, working, rounded)
        expected = [d.extent.evaluate(sizes) for d in dimensions_in_memory(tensor)]
        assert list(values[tensor].shape) == expected, tensor
    return [rounded(values[output], output.dtype) for output in graph.outputs]


def _value(tensor, shape, values, sizes, working, rounded):
    operation, rank = tensor.operation, len(shape)

    def operand(x):
        if isinstance(x, Use):
            return _lined_up(values[x.tensor], x.dims, rank)
        return torch.tensor(x, dtype=working if isinstance(x, float) else None)

    match operation:
        case Iota(dim=dim):
            return _lined_up(torch.arange(shape[dim]), [dim], rank)
        case Extent(extent=extent):
            return torch.tensor(extent.evaluate(sizes))
        case View(operands=(use,)):
            return values[use.tensor].reshape(shape)
        case Slice(operands=(use,), dim=dim):
            places = operation.start.evaluate(sizes) + operation.step * torch.arange(shape[dim])
            return values[use.tensor].index_select(dim, places)
        case Scatter(operands=(added, *_)):
            extents = [int(operand(x)) for x in operation.extents]
            added, *places = (operand(x).expand(shape) for x in (added, *operation.positions))
            valid = torch.stack(
                [(x >= 0) & (x < n) for x, n in zip(places, extents, strict=True)]
            ).all(0)
            places = [x[valid].long() for x in places]
            return added.new_zeros(extents).index_put(places, added[valid], accumulate=True)
        case Collected(operands=(table,)):
            return values[table.tensor]
        case Gather(operands=(table, *indices)):
            found = _gathered(values[table.tensor], table.dims, map(operand, indices), shape)
            return found.expand(shape)
        case Reduce(function=function):
            terms = [operand(use) for use in operation.uses]
            if function == "product":
                a, b = (rounded(x, operation.uses[0].tensor.dtype).to(working) for x in terms)
                terms = [a * b]
            dims = [n for n, d in enumerate(tensor.space.dimensions) if d.kind is Kind.Reduction]
            if function == "max" and any(shape[dim] == 0 for dim in dims):
                return terms[0].sum(dims) - torch.inf
            return terms[0].amax(dims) if function == "max" else terms[0].sum(dims)
        case Pointwise(function="cast", operands=(use,)):
            return _widened(rounded(operand(use), tensor.dtype), working).expand(shape)
        case Pointwise(function="multiply_add", operands=(a, b, c)):
            return operand(a) * operand(b) + operand(c)
        case Pointwise(function="mul_unless_zero", operands=(a, b)):
            return torch.where(operand(a) == 0, 0.0, operand(a) * operand(b))
        case Pointwise(function=function):
            compute = getattr(torch, _OTHER_NAMES.get(function, function))
            result = compute(*map(operand, operation.operands))
            return result.to(working) if tensor.dtype.is_floating_point else result
    return operand(operation.operands[0])
