"""Tiny seeded models, built and saved by transformers."""

import json

import numpy as np
import tokenizers
import torch
import transformers

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"

# Widths that no tile divides, so that padding is always in play.
COMMON = {
    "vocab_size": 261,
    "hidden_size": 72,
    "intermediate_size": 100,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
    "bos_token_id": None,
    "eos_token_id": 256,
}
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 5000.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
KINDS = {
    "granitemoe": (
        "granitemoe",
        {
            "num_local_experts": 6,
            "num_experts_per_tok": 2,
            "attention_multiplier": 0.4,
            "embedding_multiplier": 3.0,
            "residual_multiplier": 0.5,
            "logits_scaling": 2.0,
            "tie_word_embeddings": True,
        },
    ),
    "llama": ("llama", {"hidden_size": 192, "head_dim": 64, "num_attention_heads": 4}),
    "llama3": ("llama", {"attention_bias": True, "rope_parameters": LLAMA3_ROPE}),
    "llama-linear": (
        "llama",
        {"rope_parameters": {"rope_type": "linear", "rope_theta": 100.0, "factor": 3.0}},
    ),
}
TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}>{{ m.content }}<end>{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)


def build(kind, **changes):
    """Norms, biases and routers are random too, and attention is sharp, so that a slip shows."""
    family, settings = KINDS[kind]
    config = transformers.AutoConfig.for_model(
        family, **json.loads(json.dumps(COMMON | settings | changes))
    )
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    noise = torch.Generator().manual_seed(0)
    for name, weight in model.named_parameters():
        values = torch.randn(weight.shape, generator=noise)
        if weight.ndim == 1:
            values = 0.3 * values + ("norm" in name)
        else:
            values *= weight.shape[-1] ** -0.5 * (2 if "q_proj" in name else 1)
        weight.data = values.bfloat16().float()
    return model


def save(model, folder, dtype=torch.bfloat16, **options):
    copy = transformers.AutoModelForCausalLM.from_config(model.config)
    copy.load_state_dict(model.state_dict())
    copy.to(dtype).save_pretrained(folder, **options)
    letters = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.BPE({c: i for i, c in enumerate(letters)}, [])
    )
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="<end>", chat_template=TEMPLATE
    ).save_pretrained(folder)
    return folder


def logits(model, tokens):
    with torch.inference_mode():
        return model(torch.tensor([tokens])).logits[0].numpy()


def random_tokens(count, seed=0):
    return np.random.default_rng(seed).integers(COMMON["vocab_size"], size=count).tolist()


def row_errors(found, expected):
    return np.linalg.norm(found - expected, axis=1) / np.linalg.norm(expected, axis=1)


def edit_json(path, change):
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps(content))
