"""The records of a fusion, and the questions that can be asked of them."""
