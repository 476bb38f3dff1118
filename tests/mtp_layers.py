"""MTP layers from outside our code: a module to train and save, and the logits to expect of it.

transformers has the layer for DeepSeek-V3 and GLM-4.5. For the others, `Mtp` puts a decoder layer
of transformers' in the wiring of these sources:

- SGLang, python/sglang/srt/models/: deepseek_nextn.py, glm4_moe_nextn.py, glm_ocr_nextn.py and
  qwen3_next_mtp.py.
- vLLM, vllm/model_executor/models/: deepseek_mtp.py, glm4_moe_mtp.py, glm_ocr_mtp.py and
  qwen3_next_mtp.py. deepseek_v2.py and vllm/v1/spec_decode/eagle.py show what the layer is fed.

In all eight, the embedding and the hidden state each pass an RMS norm, and are concatenated with
the embedding first. A projection with no bias, one decoder layer and the layer's own final norm
follow. Qwen's norms add one to their weights, and its layer has full attention. Row i has position
i, the embedding of token i + 1, and the model's hidden state after its final norm.

For DeepSeek, GLM and GLM-OCR, vLLM differs from SGLang in two ways, and we follow SGLang. It zeroes
the embedding at position 0. And it makes a further draft from the layer's output before that
layer's final norm, where SGLang takes it after. For Qwen3-Next the two agree.

GLM-5.3 has the same wiring, and its layer has one stream (vLLM's glm5next/nvidia/mtp.py).
`StreamsMtp` follows vLLM's qwen4_exp/nvidia/mtp.py for Qwen3.8, and DeepSeek's model.py for V4.
"""

import copy
import re

import torch
import transformers
from torch import nn
from transformers.modeling_layers import MtpModel

IN_TRANSFORMERS = ("deepseek_v3", "glm4_moe")
WITH_STREAMS = ("qwen4_exp_text", "deepseek_v4")

_QWEN = {
    "enorm.": "mtp.pre_fc_norm_embedding.",
    "hnorm.": "mtp.pre_fc_norm_hidden.",
    "eh_proj.": "mtp.fc.",
    "e_proj.": "mtp.fc_embedding.",
    "h_proj.": "mtp.fc_hidden.",
    "body.": "mtp.",
}
_DEEPSEEK_V4 = {
    r"^(body\.(layers\.0\.)?)?": "mtp.0.",
    r"hc_head\.hc_": "hc_head_",
    r"(attn|ffn)_hc\.": r"hc_\1_",
    "self_attn": "attn",
    "mlp": "ffn",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "sinks": "attn_sink",
    "q_a_norm": "q_norm",
    "e_score_correction_bias": "bias",
    r"(q_[ab]|o_[ab]|kv)_proj": r"w\1",
    "gate_proj": "w1",
    "down_proj": "w2",
    "up_proj": "w3",
}


def layer_for(model):
    """`tiny_models.build` makes it the model's `mtp`, so that they train and save together."""
    config = copy.deepcopy(model.config.get_text_config())
    config.num_hidden_layers, config.first_k_dense_replace, config.ple_layer_ids = 1, 0, []
    for key in ("layer_types", "mlp_layer_types", "indexer_types"):
        if getattr(config, key, None):  # The last of a tiny model's is full, and has experts.
            setattr(config, key, getattr(config, key)[-1:])
    if config.model_type == "deepseek_v4":
        config.layer_types = ["sliding_attention"]
    body = transformers.AutoModel.from_config(config, experts_implementation="eager")
    body.embed_tokens = None
    if config.model_type == "glm5_next_text":
        body.config.hc_mult = 1
        body.layers[0].attn_hc = body.layers[0].ffn_hc = _PlainResidual()
    return StreamsMtp(body) if config.model_type in WITH_STREAMS else Mtp(body)


class _PlainResidual(nn.Module):
    """A hyper-connection of one stream, whose weights are all one."""

    def forward(self, streams):
        ones = torch.ones_like(streams[..., :1])
        return ones[..., 0], ones, streams[:, :, 0]


class Mtp(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.body, norm, width = body, type(body.norm), body.config.hidden_size
        self.enorm, self.hnorm = (norm(width, body.config.rms_norm_eps) for _ in range(2))
        self.eh_proj = nn.Linear(2 * width, width, bias=False)

    def forward(self, features, next_embeddings, positions=None):
        """Gives the input of the model's head, and the features for a further draft.

        All are [batch, tokens, width]."""
        joined = torch.cat([self.enorm(next_embeddings), self.hnorm(features)], dim=-1)
        return _outputs(self.body, inputs_embeds=self.eh_proj(joined), position_ids=positions)


class StreamsMtp(nn.Module):
    """Its features are the streams. Each is projected, and gets the same projected embedding."""

    def __init__(self, body):
        super().__init__()
        self.body, width, eps = body, body.config.hidden_size, body.config.rms_norm_eps
        self.is_qwen = body.config.model_type.startswith("qwen")
        # Qwen's norm is over all streams together. llama.cpp takes it over each.
        norm = type(body.hyper_connection_mixer.hc_norm if self.is_qwen else body.norm)
        self.enorm = norm(width, eps=eps)
        self.hnorm = norm(width * (body.config.hc_count if self.is_qwen else 1), eps=eps)
        self.e_proj, self.h_proj = (nn.Linear(width, width, bias=False) for _ in range(2))

    def forward(self, features, next_embeddings, positions=None):
        normed = self.hnorm(features.unflatten(2, (-1, len(self.hnorm.weight))))
        streams = self.h_proj(normed.view(*features.shape[:2], -1, self.h_proj.in_features))
        streams = streams + self.e_proj(self.enorm(next_embeddings))[:, :, None]
        given = streams.flatten(2) if self.is_qwen else streams
        with self.body.layers[0].register_forward_pre_hook(lambda _, x: (given, *x[1:])):
            return _outputs(self.body, inputs_embeds=next_embeddings, position_ids=positions)


def _outputs(body, **inputs):
    """Gives the input of the head, and the features that an MTP layer takes."""
    streams = []
    with body.layers[-1].register_forward_hook(lambda *seen: streams.append(seen[-1])):
        normed = body(**inputs, use_cache=False).last_hidden_state
    return normed, streams[0].flatten(2) if body.config.model_type in WITH_STREAMS else normed


def inputs_of(model, tokens, **images):
    """What `Mtp` takes for tokens [batch, count]: a row for each but the last.

    `images` are `pixel_values` and `image_grid_thw`, for the runs of the image token.
    """
    embeddings, positions = model.get_input_embeddings()(tokens), None
    if images:
        pictured, grids = tokens == model.config.image_token_id, images["image_grid_thw"]
        rows = torch.cat(model.model.get_image_features(**images).pooler_output)
        embeddings = embeddings.masked_scatter(pictured[..., None], rows)
        positions, _ = model.model.get_rope_index(tokens, pictured.int(), grids)
    given = {"inputs_embeds": embeddings} if images else {"input_ids": tokens}
    _, features = _outputs(model.get_decoder(), **given, position_ids=positions)
    return features[:, :-1], embeddings[:, 1:], positions[..., :-1] if images else None


def training_logits(model, tokens):
    """[batch, count - 1, vocabulary], with gradients. Row i guesses token i + 2."""
    return model.lm_head(model.mtp(*inputs_of(model, tokens))[0])


@torch.no_grad()
def logits(model, tokens, **images):
    """[len(tokens) - 1, vocabulary]. Row i has seen tokens up to i + 1, and guesses token i + 2."""
    features, embeddings, positions = inputs_of(model, torch.tensor([tokens]), **images)
    if model.config.model_type in IN_TRANSFORMERS:
        positions = torch.arange(1, len(tokens))[None]
        own = _as_transformers(model).forward_layer(0, features, positions, None, None, embeddings)
    else:
        layer = copy.deepcopy(model.mtp).double()
        own, _ = layer(features.double(), embeddings.double(), positions)
    return (own[0].double() @ model.lm_head.weight.double().T).numpy()


def stored(model):
    """The layer's tensors, under the names that real downloads give them."""
    config = model.config.get_text_config()
    if config.model_type.startswith("qwen"):
        return _with_separate_experts(_renamed(model.mtp, _QWEN))
    if config.model_type == "deepseek_v4":
        tensors = _with_separate_experts(dict(model.mtp.state_dict()))
        for old, new in _DEEPSEEK_V4.items():
            tensors = {re.sub(old, new, name): tensor for name, tensor in tensors.items()}
        return tensors
    wrapper = "language_model." if config is not model.config else ""
    layer = f"model.{wrapper}layers.{config.num_hidden_layers}."
    names = {"body.layers.0.": layer, "body.norm.": f"{layer}shared_head.norm.", "": layer}
    copies = {
        f"{layer}embed_tokens.weight": model.get_input_embeddings().weight.detach(),
        f"{layer}shared_head.head.weight": model.lm_head.weight.detach(),
    }
    return _with_separate_experts(_renamed(model.mtp, names)) | copies


def _as_transformers(model):
    with torch.random.fork_rng():
        theirs = MtpModel(model, 1).eval()
    names = {"body.layers.0.": "mtp_block.", "body.norm.": "post_norm.", "": ""}
    theirs.layers[0].load_state_dict(_renamed(model.mtp, names))
    return theirs


def _renamed(module, prefixes):
    def rename(name):
        old = next(prefix for prefix in prefixes if name.startswith(prefix))
        return prefixes[old] + name.removeprefix(old)

    return {rename(name): tensor for name, tensor in module.state_dict().items()}


def _with_separate_experts(tensors):
    for name in [name for name in tensors if name.endswith("experts.gate_up_proj")]:
        prefix = name.removesuffix("gate_up_proj")
        stacks = *tensors.pop(name).chunk(2, dim=1), tensors.pop(f"{prefix}down_proj")
        for part, stack in zip(("gate", "up", "down"), stacks, strict=True):
            tensors |= {f"{prefix}{e}.{part}_proj.weight": each for e, each in enumerate(stack)}
    return tensors
