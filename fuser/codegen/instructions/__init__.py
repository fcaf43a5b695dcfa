"""The statements that compute one tensor, for each kind of instruction."""
