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
"""

import copy

import torch
import transformers
from torch import nn
from transformers.modeling_layers import MtpModel

IN_TRANSFORMERS = ("deepseek_v3", "glm4_moe")

_QWEN = {
    "enorm.": "mtp.pre_fc_norm_embedding.",
    "hnorm.": "mtp.pre_fc_norm_hidden.",
    "eh_proj.": "mtp.fc.",
    "body.": "mtp.",
}


class Mtp(nn.Module):
    """`tiny_models.build` makes it the model's `mtp`, so that they train and save together."""

    def __init__(self, model):
        super().__init__()
        config = copy.deepcopy(model.config.get_text_config())
        config.num_hidden_layers, config.first_k_dense_replace = 1, 0
        for key in ("layer_types", "mlp_layer_types", "indexer_types"):
            if getattr(config, key, None):  # The last of a tiny model's is full, and has experts.
                setattr(config, key, getattr(config, key)[-1:])
        self.body = transformers.AutoModel.from_config(config, experts_implementation="eager")
        self.body.embed_tokens = None
        norm, width = type(self.body.norm), config.hidden_size
        self.enorm, self.hnorm = (norm(width, config.rms_norm_eps) for _ in range(2))
        self.eh_proj = nn.Linear(2 * width, width, bias=False)

    def forward(self, features, next_embeddings, positions=None):
        """Its own features, for the model's head. All are [batch, tokens, width]."""
        joined = torch.cat([self.enorm(next_embeddings), self.hnorm(features)], dim=-1)
        return self.body(
            inputs_embeds=self.eh_proj(joined), position_ids=positions, use_cache=False
        ).last_hidden_state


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
    features = model.get_decoder()(
        inputs_embeds=embeddings, position_ids=positions, use_cache=False
    ).last_hidden_state
    return features[:, :-1], embeddings[:, 1:], positions[..., :-1] if images else None


def training_logits(model, tokens):
    """[batch, count - 1, vocabulary], with gradients. Row i guesses token i + 2."""
    return model.lm_head(model.mtp(*inputs_of(model, tokens)))


@torch.no_grad()
def logits(model, tokens, **images):
    """[len(tokens) - 1, vocabulary]. Row i has seen tokens up to i + 1, and guesses token i + 2."""
    features, embeddings, positions = inputs_of(model, torch.tensor([tokens]), **images)
    if model.config.model_type in IN_TRANSFORMERS:
        positions = torch.arange(1, len(tokens))[None]
        own = _as_transformers(model).forward_layer(0, features, positions, None, None, embeddings)
    else:
        own = copy.deepcopy(model.mtp).double()(features.double(), embeddings.double(), positions)
    return (own[0].double() @ model.lm_head.weight.double().T).numpy()


def stored(model):
    """The layer's tensors, under the names that real downloads give them."""
    config = model.config.get_text_config()
    if config.model_type.startswith("qwen"):
        return _with_separate_experts(_renamed(model.mtp, _QWEN))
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
