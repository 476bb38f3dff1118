"""From float matrices to codes and scales."""
