"""One layer of attention, beside the kernels that PyTorch has for it."""
