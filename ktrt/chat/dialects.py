"""Each family's dialect, recognized from its chat template."""

from dataclasses import replace

from ktrt.chat.braced_arguments import QUOTE, BracedArguments
from ktrt.chat.dialect import Dialect
from ktrt.chat.element_arguments import ElementArguments
from ktrt.chat.gemma import Gemma
from ktrt.chat.harmony import HARMONY
from ktrt.chat.syntax import MINIMAX_PREFIX, CallSyntax, ReasoningTags, Tags

_HERMES = CallSyntax(
    call_open="<tool_call>\n",
    arguments_key="arguments",
    call_close="\n</tool_call>",
    separator="\n",
)
_QWEN3_CODER = CallSyntax(
    call_open="<tool_call>\n<function=",
    name_close=">\n",
    tags=Tags("<parameter=", ">", "</parameter>", padding="\n"),
    call_close="</function>\n</tool_call>",
    separator="\n",
    ends_reasoning=True,
)
_DEEPSEEK_V31 = CallSyntax(
    section_open="<｜tool▁calls▁begin｜>",
    call_open="<｜tool▁call▁begin｜>",
    name_close="<｜tool▁sep｜>",
    call_close="<｜tool▁call▁end｜>",
    section_close="<｜tool▁calls▁end｜>",
)
_DEEPSEEK_V3 = replace(
    _DEEPSEEK_V31,
    call_open="<｜tool▁call▁begin｜>function<｜tool▁sep｜>",
    name_close="\n```json\n",
    call_close="\n```<｜tool▁call▁end｜>",
    separator="\n",
)
_DEEPSEEK_V32 = CallSyntax(
    section_open="<｜DSML｜function_calls>\n",
    call_open='<｜DSML｜invoke name="',
    name_close='">\n',
    tags=Tags(
        '<｜DSML｜parameter name="',
        '" string="true">',
        "</｜DSML｜parameter>",
        json_key_close='" string="false">',
    ),
    call_close="</｜DSML｜invoke>\n",
    section_close="</｜DSML｜function_calls>",
)
_DEEPSEEK_V4 = replace(
    _DEEPSEEK_V32, section_open="<｜DSML｜tool_calls>\n", section_close="</｜DSML｜tool_calls>"
)
_KIMI_K2 = CallSyntax(
    section_open="<|tool_calls_section_begin|>",
    call_open="<|tool_call_begin|>",
    numbered_prefix="functions.",
    name_close="<|tool_call_argument_begin|>",
    call_close="<|tool_call_end|>",
    section_close="<|tool_calls_section_end|>",
    ends_reasoning=True,
)
_MINIMAX_M2 = CallSyntax(
    section_open="<minimax:tool_call>\n",
    call_open='<invoke name="',
    name_close='">\n',
    tags=Tags('<parameter name="', '">', "</parameter>"),
    call_close="</invoke>\n",
    section_close="</minimax:tool_call>",
)
_MINIMAX_M3 = Dialect(
    "minimax-m3",
    CallSyntax(
        section_open=f"{MINIMAX_PREFIX}<tool_call>\n",
        call_open=f'{MINIMAX_PREFIX}<invoke name="',
        name_close='">',
        notation=ElementArguments(),
        call_close=f"{MINIMAX_PREFIX}</invoke>\n",
        section_close=f"{MINIMAX_PREFIX}</tool_call>",
    ),
    tags=ReasoningTags("<mm:think>", "</mm:think>", "</mm:think>", closes_unopened=True),
    other_markers=(MINIMAX_PREFIX,),
    mode_variable="thinking_mode",
)
_GEMMA_4 = Gemma(
    "gemma-4",
    CallSyntax(
        call_open="<|tool_call>call:",
        notation=BracedArguments(),
        call_close="<tool_call|>",
        ends_reasoning=True,
    ),
    tags=ReasoningTags("<|channel>thought", "<channel|>", "<channel|>", recurs=True),
    stops=("<turn|>", "<|tool_response>"),
    chat_only=True,
)
_GLM_45 = CallSyntax(
    call_open="<tool_call>",
    name_close="\n",
    tags=Tags("<arg_key>", "</arg_key>\n<arg_value>", "</arg_value>"),
    call_close="</tool_call>",
    separator="\n",
)
_GLM_47 = CallSyntax(
    call_open="<tool_call>",
    tags=Tags("<arg_key>", "</arg_key><arg_value>", "</arg_value>", after=""),
    call_close="</tool_call>",
)
_GRANITE = CallSyntax(
    section_open="<|tool_call|>[",
    arguments_key="arguments",
    separator=", ",
    section_close="]",
    other_trigger="<tool_call>",
    bare_start="[",
)
_MISTRAL = replace(_GRANITE, section_open="[TOOL_CALLS][", other_trigger="", bare_start="")
_LLAMA_3 = CallSyntax(arguments_key="parameters", separator="; ", bare_start="{", parallel=False)

# The first whose signs are all in the template's text is chosen.
_SIGNS: list[tuple[tuple[str, ...], Dialect]] = [
    (("<|start|>assistant", "<|channel|>analysis", "<|message|>", "<|call|>"), HARMONY),
    (("<|tool_call>call:", QUOTE), _GEMMA_4),
    (("｜DSML｜", "function_calls"), Dialect("deepseek-v3.2", _DEEPSEEK_V32)),
    (("｜DSML｜", "tool_calls>"), Dialect("deepseek-v4", _DEEPSEEK_V4)),
    (("<｜tool▁sep｜>", "```json", "is_last_user"), Dialect("deepseek-v3", _DEEPSEEK_V3)),
    # Before V3-0324, the template drops calls beside text, and opens only the first round of them.
    (("<｜tool▁sep｜>", "```json"), Dialect("deepseek-v3", _DEEPSEEK_V3, inline_calls=True)),
    (("<｜tool▁sep｜>",), Dialect("deepseek-v3.1", _DEEPSEEK_V31)),
    (
        ("<|tool_calls_section_begin|>",),
        Dialect("kimi-k2", _KIMI_K2, call_id="functions.{name}:{count}"),
    ),
    (("<minimax:tool_call>",), Dialect("minimax-m2", _MINIMAX_M2)),
    (
        ("<tool_call>", "</arg_key><arg_value>"),
        Dialect("glm-4.7", _GLM_47, tags=ReasoningTags(skip="</think>")),
    ),
    (("<tool_call>", "<arg_key>"), Dialect("glm-4.5", _GLM_45)),
    (("<tool_call>", "<function=", "<parameter="), Dialect("qwen3-coder", _QWEN3_CODER)),
    ((MINIMAX_PREFIX, "<tool_call>", "<invoke"), _MINIMAX_M3),
    (("<tool_call>", "<invoke"), Dialect("plain")),  # Only the outer tags are Hermes's.
    (("<tool_call>", "</tool_call>"), Dialect("hermes", _HERMES)),
    (("<|tool_call|>", "set available_tools"), Dialect("granite-3.3", _GRANITE)),
    (
        ("<|tool_call|>", "<|start_of_role|>"),
        Dialect("granite-3", _GRANITE, result_role="tool_response"),
    ),
    (("[TOOL_CALLS]", '"call_id"'), Dialect("mistral", _MISTRAL, call_id="{count:09d}")),
    (("<|start_header_id|>ipython", '"parameters": '), Dialect("llama-3", _LLAMA_3)),
]


def dialect_of(template: str) -> Dialect:
    matches = (dialect for signs, dialect in _SIGNS if all(sign in template for sign in signs))
    dialect = next(matches, Dialect("plain"))
    return replace(dialect, reasons=dialect.tags.open in template or dialect.tags.close in template)
