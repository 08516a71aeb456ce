"""Reference distributions of the training inputs, and statistical tests of new data against them."""
