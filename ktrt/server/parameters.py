"""A request's body. A known field is honoured, advisory or refused, and an unknown one ignored."""

import contextlib
import re
from abc import abstractmethod
from collections.abc import Collection, Iterator, Mapping
from typing import Annotated, Any, ClassVar, Self

from pydantic import Field, PrivateAttr

from ktformats.errors import InputError
from ktrt.inference.options import Options
from ktrt.inference.pipeline import Pipeline
from ktrt.inference.prompts import Prompt
from ktrt.server.reply import Reply, ReplyContext
from ktrt.validation import RequestModel, Tagged, TokenId, aliases

# One text or list of token ids, or a list of either.
Texts = Annotated[str | list[Annotated[str | TokenId | list[TokenId], Tagged]], Tagged]


class Parameters(RequestModel):
    advisory = "metadata store user"
    prompt_field: ClassVar[str] = "prompt"

    model: str | None = Field(default=None, description="Any name means the served model")

    _given: Collection[str] = PrivateAttr(())

    @classmethod
    def parse(cls, given: Any, strict: bool = True) -> Self:
        parameters = super().parse(given, strict)
        parameters._given = {name for name, value in given.items() if value is not None}
        return parameters

    def field_names(self) -> Mapping[str, str]:
        """This request's names for the fields that the pipeline and the engine complain of."""
        return {"prompt": self.prompt_field} | {
            name: next((each for each in names if each in self._given), names[0])
            for name, names in aliases(type(self)).items()
        }

    @contextlib.contextmanager
    def renaming_errors(self) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            field = error.field or ""
            own = self.field_names().get(re.split(r"[.\[]", field)[0])
            if own is None or field.startswith(own):
                raise
            # A plain word such as "prompt" is a field's name only where it opens the message.
            mention = re.escape(field) if "_" in field else f"^{re.escape(field)}"
            error.args, error.field = (re.sub(mention, own, str(error)),), own
            raise


class Query(Parameters):
    """A request that the engine has no part in."""

    @abstractmethod
    def answer(self, pipeline: Pipeline) -> dict[str, Any]: ...


class GenerationParameters(Parameters):
    """What an API implements: the way from its request to the pipeline, and its reply's format."""

    stream: bool = False

    @abstractmethod
    def prompts(self, pipeline: Pipeline) -> list[Prompt]: ...

    @abstractmethod
    def options(self, pipeline: Pipeline) -> Options: ...

    @abstractmethod
    def reply(self, context: ReplyContext) -> Reply: ...


def as_batch(given: Texts, field: str, most: int) -> list[str | list[int]]:
    is_one = isinstance(given, str) or _is_token_ids(given[:1])
    batch: Any = [given] if is_one else given
    if len(batch) > most:
        raise InputError(f"{field} has {len(batch)} entries, and the limit is {most}.", field)
    for entry in batch:
        if not isinstance(entry, str) and not _is_token_ids(entry):
            raise InputError(
                f"{field} must be a text, a list of token ids, or a list of either.", field
            )
    return batch


def _is_token_ids(given: object) -> bool:
    return isinstance(given, list) and all(isinstance(each, int) for each in given)
