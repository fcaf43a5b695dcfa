"""Moving views, slices and gathers off computed tensors, where each would be a cut."""
