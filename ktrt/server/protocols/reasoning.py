"""Whether and how long a model reasons, in each server's spelling, and the template's variables."""

from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import Field

from ktrt.chat.template import THINKING_SWITCHES
from ktrt.inference.options import ChatDefaults, Conversation, ReasoningFormat
from ktrt.validation import Empty, RequestModel, Tagged, aliased

# New levels keep coming, and only the template tells them apart.
Effort = Annotated[str, Field(max_length=32, examples=["none", "low", "medium", "high"])]

_OFF = ("none", "off", "disabled")
_AS_USUAL = (None, "", "auto", "default")
_FORMATS: dict[str, ReasoningFormat] = {
    "none": "content",
    "raw": "content",
    "deepseek-legacy": "both",
    "hidden": "hidden",
}


class _Thinking(RequestModel):
    """This is the form of Anthropic, DeepSeek and Z.ai."""

    advisory = "display"

    type: str = Field(default="auto", examples=["enabled", "adaptive", "disabled"])
    budget_tokens: int | None = None


class _Reasoning(RequestModel):
    """This is the form of OpenAI and OpenRouter."""

    advisory = "context generate_summary summary"

    effort: Effort | None = None
    enabled: bool | None = None
    max_tokens: int | None = None
    exclude: bool = False


class ReasoningParameters(RequestModel):
    advisory = "stream_reasoning"

    reasoning_effort: Effort | None = None
    reasoning: Annotated[bool | _Reasoning | None, Tagged] = None
    thinking: Annotated[bool | Effort | _Thinking | None, Tagged] = aliased(
        "thinking", "enable_thinking", "think"
    )
    reasoning_budget: int | None = aliased(
        "reasoning_budget",
        "reasoning_budget_tokens",
        "thinking_budget",
        "thinking_budget_tokens",
        "thinking_token_budget",
    )
    reasoning_format: Literal[
        "auto", "deepseek", "parsed", "deepseek-legacy", "none", "raw", "hidden"
    ] = "auto"
    separate_reasoning: bool = True
    include_reasoning: bool = True
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    documents: list[dict[str, Any]] = Field(default_factory=list)
    chat_template: Empty = None

    def _with_reasoning(
        self,
        conversation: Conversation,
        defaults: ChatDefaults,
        effort: str | None = None,
        thinks_unasked: bool = True,
    ) -> Conversation:
        """`effort` is from a field of the API's own."""
        switch, budget, effort = self._asked(effort)
        own = {name: v for name, v in self.chat_template_kwargs.items() if v is not None}
        usual = dict(defaults.variables)
        usual_switches = [usual.pop(name) for name in THINKING_SWITCHES if name in usual]
        variables = usual | ({"documents": self.documents} if self.documents else {})
        if effort not in _AS_USUAL:
            variables["reasoning_effort"] = effort = "none" if effort in _OFF else effort
            if switch is None and (thinks_unasked or effort == "none"):
                switch = effort != "none"
        if switch is None and (budget or 0) > 0:
            switch = True
        if switch is None and usual_switches:
            switch = usual_switches[0]
        if (budget := defaults.reasoning_budget if budget is None else budget) == 0:
            switch = False
        if own.keys() & THINKING_SWITCHES:  # The template's own name has the last word.
            switch = None
        elif switch is not None or not thinks_unasked:
            variables["enable_thinking"] = bool(switch)
        return replace(
            conversation,
            variables=variables | own,
            skip_reasoning=switch is False or budget == 0,
            reasoning_budget=budget if budget > 0 else None,
            reasoning_format=self._reasoning_format(),
        )

    def _asked(self, effort: str | None) -> tuple[bool | None, int | None, str | None]:
        """The switch, the budget and the effort."""
        switch, budget, effort = None, self.reasoning_budget, effort or self.reasoning_effort
        for given in self.reasoning, self.thinking:
            match given:
                case bool():
                    switch = given
                case str():
                    effort = effort or given
                case _Thinking():
                    switch = None if given.type in _AS_USUAL else given.type not in _OFF
                    budget = given.budget_tokens if budget is None else budget
                case _Reasoning():
                    switch, effort = given.enabled, effort or given.effort
                    budget = given.max_tokens if budget is None else budget
        return switch, budget, effort

    def _reasoning_format(self) -> ReasoningFormat:
        excluded = isinstance(self.reasoning, _Reasoning) and self.reasoning.exclude
        if excluded or not self.include_reasoning:
            return "hidden"
        asked = self.reasoning_format if self.separate_reasoning else "none"
        return _FORMATS.get(asked, "apart")
