from ktformats.groups import Codes

__all__ = ["Codes"]
