"""The blocks that families are built from."""

from ktrt.models.blocks.attention import Attention
from ktrt.models.blocks.deltanet import DeltaNet
from ktrt.models.blocks.experts import Mlp, Moe, sigmoid_router, softmax_router
from ktrt.models.blocks.kda import Kda
from ktrt.models.blocks.latent import Indexer, LatentAttention
from ktrt.models.blocks.parts import Block, Chain, Norm

__all__ = [
    "Attention",
    "Block",
    "Chain",
    "DeltaNet",
    "Indexer",
    "Kda",
    "LatentAttention",
    "Mlp",
    "Moe",
    "Norm",
    "sigmoid_router",
    "softmax_router",
]
