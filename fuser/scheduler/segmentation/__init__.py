"""Cutting a fusion into kernels, so that their times add up to the least.

`search` works back from the outputs. At each step, `offers` lists the kernels that could store the
latest value still needed; whatever such a kernel reads is needed in turn. A tensor that no kernel
stores is computed by each kernel that needs it, so recomputing is one more way to cut.
"""
