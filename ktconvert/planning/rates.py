"""What one core does in a second. The first four are of an AMD Zen 4."""

PACKED_WEIGHTS = 3e8
SEARCHED_WEIGHTS = 6e7
COMPARED_WEIGHTS = 1.2e8
FLOAT_OPERATIONS = 9e10
COPIED_BYTES = 1.5e9  # Into new memory or the page cache.
CHECKSUMMED_BYTES = 2e9  # Read from the page cache.
