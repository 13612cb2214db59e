"""One set of operations (`interface`) and the back ends that implement it."""
