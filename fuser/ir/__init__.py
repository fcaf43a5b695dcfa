"""What a fusion is inside: integer expressions, the graph, its algebra and its schedule."""
