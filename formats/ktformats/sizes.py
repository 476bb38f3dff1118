"""The sizes that the layouts are built from."""

PANEL_OUTPUTS = 16
TILE_INPUTS = 64
GROUP_INPUTS = 32
MARLIN_OUTPUTS, MARLIN_INPUTS = 64, 128
MAX_INPUTS = 131072  # Keeps a row's integer sum within int32.


def round_up(value: int, unit: int) -> int:
    return -(-value // unit) * unit


def panels_of(rows: slice) -> slice:
    return slice(rows.start // PANEL_OUTPUTS, -(-rows.stop // PANEL_OUTPUTS))
