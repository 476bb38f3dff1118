"""The Python API: `Model`, which `ktrt.load` returns.

The other modules here are internal. They join the text layer to the engine, once, for
`Model.generate`, the server and the terminal.
"""

from ktrt.inference.model import Model

__all__ = ["Model"]
