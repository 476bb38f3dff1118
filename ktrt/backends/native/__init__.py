"""The CPU backend: the C++ kernels on a mapped pack. It never imports torch."""
