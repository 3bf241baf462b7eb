"""Attention and experts on the GPU and TPU kernels of tokamax and JAX. `layers` has their plain forms."""
