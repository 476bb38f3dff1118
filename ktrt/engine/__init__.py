"""Steps a flat batch of tokens from several sequences, over paged state."""
