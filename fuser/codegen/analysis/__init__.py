"""What a scheduled fusion means: its loops, its buffers, and the value of each element."""
