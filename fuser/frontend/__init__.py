"""Functions on torch tensors. Each defines an ordinary fusion from `ops` and calls its program."""
