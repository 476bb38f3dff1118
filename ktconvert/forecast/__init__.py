"""`ktconvert plan`: which packs of a model fit a machine, and how fast they would run."""
