"""Where a prompt's messages start, found from its tokens alone."""

from collections.abc import Sequence

from ktrt.chat.tokenizer import Tokenizer

_MESSAGE_OPENERS = (
    "<|im_start|>",  # Qwen, and other ChatML
    "<|start_of_role|>",  # Granite
    "<|start_header_id|>",  # Llama 3
    "[INST]",  # Mistral
    "]~b]",  # MiniMax
    "<|start|>",  # Harmony
    "<|turn>",  # Gemma 4
    *("<｜User｜>", "<｜Assistant｜>"),  # DeepSeek
    *("<|im_system|>", "<|im_user|>", "<|im_assistant|>"),  # Kimi
    *("<|system|>", "<|user|>", "<|assistant|>", "<|observation|>"),  # GLM
)


def message_boundaries(tokenizer: Tokenizer, token_ids: Sequence[int]) -> list[int]:
    """Gives ascending counts of tokens that a later turn is likely to share with this prompt.

    Each ends just before a message or the generation prompt. In a format whose opening tokens are
    not known, every special token is taken for one.
    """
    for openers in (set(map(tokenizer.token_id, _MESSAGE_OPENERS)), tokenizer.special_ids):
        if found := [count for count, token in enumerate(token_ids) if count and token in openers]:
            return found
    return []
