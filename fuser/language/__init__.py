"""What users write: handles to a graph and its nodes, and the operations on them."""
