"""Who holds each page and slot of the model's state, and which prefixes can be reused."""
