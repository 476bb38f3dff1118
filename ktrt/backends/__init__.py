"""Implementations of `ktrt.ops.Ops`."""
