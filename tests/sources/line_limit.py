"""A bound on work that no busy machine can upset."""

import contextlib
import itertools
import sys

import pytest


@contextlib.contextmanager
def line_limit(most):
    """Fails as soon as this thread has run more lines of Python, so an endless loop ends too."""
    lines = itertools.count()

    def trace(*_):
        if next(lines) > most:
            pytest.fail(f"More than {most:,} lines were run.")
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        yield
    finally:
        sys.settrace(before)
