"""One module for each API: the way from its requests to the pipeline, and its replies."""
