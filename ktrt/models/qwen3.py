"""Qwen3, dense: Llama with a norm on each head's query and key."""

from ktrt.models.blocks import Attention, Mlp
from ktrt.models.config import Config
from ktrt.models.decoder import Decoder
from ktrt.models.family import Family
from ktrt.models.layer import Layer, transformer_layer
from ktrt.models.names import Names
from ktrt.models.window import layer_windows


def build(config: Config) -> Decoder:
    def slides(index: int) -> bool:
        return index >= config.aside().size("max_window_layers", least=0)

    windows = layer_windows(config, "use_sliding_window", slides)

    def layer(names: Names, index: int) -> Layer:
        attention = Attention(
            config, names.within("attention", "self_attn"), norm="head", window=windows[index]
        )
        mlp = Mlp(config, names.within("mlp", "mlp"), config.size("intermediate_size"), "expert")
        return transformer_layer(config, names, attention, mlp)

    return Decoder(config, layer)


_DEFAULTS = {
    "vocab_size": 151936,
    "hidden_size": 4096,
    "intermediate_size": 22016,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 32,
    "max_position_embeddings": 32768,
    "head_dim": 128,
    "sliding_window": 4096,
    "max_window_layers": 28,
}
FAMILY = Family(build, "qwen3", defaults=_DEFAULTS, fixed={"qk_norm": True}, has_window=True)
