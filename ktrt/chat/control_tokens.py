"""Which of a model's tokens only its chat template may write."""

import re

from ktformats.errors import InputError
from ktrt.chat.escaping import MARK, Escaper, TokenMarker
from ktrt.chat.infill import INFILL_TOKENS
from ktrt.chat.syntax import THINK_CLOSE, THINK_OPEN
from ktrt.chat.template import ChatTemplate
from ktrt.chat.tokenizer import Tokenizer

# Templates and parsers look for these in the text, whether or not they are tokens.
_SOUGHT = {THINK_OPEN, THINK_CLOSE, "<tool_response>", "</tool_response>"}
_TAG = re.compile(r"[^\w\s].*[^\W_].*[^\w\s]")
# Templates may put these together from pieces, so that their source does not show them.
_ALWAYS_CONTROL = re.compile(r"<[|｜].+[|｜]>|\W+(system|user|assistant|tool)\W+", re.IGNORECASE)


class ControlTokens:
    """The special tokens, and the added tokens that are tags in the template's markup."""

    def __init__(
        self, tokenizer: Tokenizer, template: ChatTemplate | None, image_token: int | None = None
    ) -> None:
        added = tokenizer.added_tokens
        if image_token is not None and image_token not in added:
            raise InputError(
                f"tokenizer.json has no added token {image_token}, which is the config's "
                "image_token_id. Convert the model again with its own tokenizer."
            )
        source, markers = (template.source, template.dialect.markers) if template else ("", ())
        markup = " ".join([source, *markers, *_SOUGHT, *INFILL_TOKENS])
        tokens = {
            token
            for token_id, token in added.items()
            if token_id in tokenizer.special_ids
            or token_id == image_token
            or _ALWAYS_CONTROL.fullmatch(token)
            or (_TAG.fullmatch(token) and (token in markup or token.replace("/", "") in markup))
        }
        sought = _SOUGHT.union(template.dialect.reasoning_markers if template else ())
        self._control = TokenMarker(tokens | sought, source)
        images = [] if image_token is None else [added[image_token]]
        self._reserved = TokenMarker(images, source)
        self._for_marked = tokenizer.for_escaped_text(tokens)
        # Where the normalizer adds a space, the two differ on the template's own tokens too.
        self._for_unmarked = tokenizer if tokenizer.normalizer_prepends else self._for_marked

    def escaper(self) -> Escaper:
        return Escaper(self._control, self._reserved)

    def tokenizer_for(self, prompt: str) -> Tokenizer:
        """Chooses the tokenizer for a `prompt` that was rendered with an `escaper`."""
        return self._for_marked if MARK in prompt else self._for_unmarked
