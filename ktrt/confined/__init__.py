"""Runs templates and compiles schemas in child processes, within limits on time and memory.

Both are programs that someone else wrote. No check from inside covers every operation that they
have, and a thread cannot be stopped. The kernel's limits hold for all of them, and a child can be
killed. This package imports little, so that a child starts quickly.
"""
