"""Training with Lightning: the module, its callbacks and loggers, and the run that `brats fit` makes of them."""
