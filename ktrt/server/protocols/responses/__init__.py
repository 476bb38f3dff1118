"""OpenAI's responses, with no state: each request carries its whole conversation."""
