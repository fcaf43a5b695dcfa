"""The kernel IR as CUDA that people can read."""
