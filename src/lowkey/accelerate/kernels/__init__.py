"""Triton kernels for the small layers of CIFAR networks, which cuDNN runs slowly."""
