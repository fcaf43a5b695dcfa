"""Long pointwise work around products: where it runs, and that it keeps to its registers."""

import fuser
from fuser.benchmark.written import takes, weight
from fuser.runtime.program import training_of


def compiled(layer, **sizes):
    fusion, inputs = layer.at(**sizes).definition()
    return fuser.compile(fusion, arch="sm_90a"), inputs


def backward_kernels(layer, **sizes):
    program, inputs = compiled(layer, **sizes)
    backward, arguments, _ = training_of(program).backward_call(
        [x.requires_grad_() for x in inputs]
    )
    return backward.kernels(*arguments)


def distances(ops, x, y):
    return ops.sum(x * x, -1, keepdim=True) + ops.sum(y * y, -1) - 2 * ops.linear(x, y)


def test_a_long_epilogue_gets_a_tile_whose_code_fits_the_cache():
    @takes("mk", weight("nk"))
    def logarithms(ops, x, w):
        y = ops.linear(x, w)
        return sum(ops.log(y + shift) for shift in range(1, 5))

    program, inputs = compiled(logarithms, m=4096, n=8192, k=4096)
    (kernel,) = program.plan(*inputs).kernels
    rows, columns, _ = kernel.config.tile
    assert rows * columns <= 64 * 128 * kernel.config.groups


def test_a_chain_of_special_functions_is_worked_on_a_fragment_at_a_time():
    @takes("mk", "nk", "n")
    def laplace(ops, x, y, weights):
        return ops.sum(ops.exp(-ops.sqrt(ops.abs(distances(ops, x, y)))) * weights, -1)

    assert all(x.spill_bytes < 64 for x in backward_kernels(laplace, m=16384, n=8192, k=32))


def test_whole_rows_of_two_products_are_not_forced_into_registers():
    @takes("mk", "nk")
    def soft_centres(ops, x, centres):
        shares = ops.softmax(-distances(ops, x, centres), -1)
        shares = ops.permute(shares, [1, 0])
        return ops.cast(shares, x.dtype) @ x / ops.sum(shares, -1, keepdim=True)

    assert not any(x.spill_bytes for x in backward_kernels(soft_centres, m=65536, n=256, k=128))
