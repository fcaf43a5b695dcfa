"""From a call to a launch: check the arguments, find or build the kernels, run them."""
