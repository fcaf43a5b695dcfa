"""Integer expressions that know their range: extents, indices and conditions."""
