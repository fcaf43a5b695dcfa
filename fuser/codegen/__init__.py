"""The one lowering: from a scheduled fusion, through the kernel IR, to CUDA."""
