"""The operations that the float reference and the GPU both do in plain torch."""

from abc import abstractmethod
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from ktrt.ops import Activation, Ops, Router, Routing, Weight

ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
}


class TorchOps(Ops[Tensor]):
    @abstractmethod
    def vector(self, weight: Weight) -> Tensor: ...

    def concat(self, x: Tensor, y: Tensor) -> Tensor:
        return torch.cat([x, y], dim=1)

    def rms_norm(self, x: Tensor, weight: Weight, eps: float) -> Tensor:
        runs = x.unflatten(1, (-1, *weight.shape))
        return functional.rms_norm(runs, weight.shape, self.vector(weight), eps).flatten(1)

    def centre(self, x: Tensor) -> Tensor:
        return x - x.mean(1, keepdim=True)

    def sigmoid(self, x: Tensor) -> Tensor:
        return x.sigmoid()

    def gelu(self, x: Tensor) -> Tensor:
        return functional.gelu(x)

    def times(self, x: Tensor, y: Tensor) -> Tensor:
        return x * y

    def add_bias(self, x: Tensor, bias: Weight) -> Tensor:
        return x + self.vector(bias)

    def add(self, x: Tensor, y: Tensor, scale: float) -> Tensor:
        return torch.add(x, y, alpha=scale)

    def scale(self, x: Tensor, factor: float) -> Tensor:
        return x if factor == 1 else x * factor

    def route(self, x: Tensor, router: Router) -> Routing[Tensor]:
        [logits] = self.linear(x, router.weight)
        scores = logits.sigmoid() if router.scoring == "sigmoid" else logits
        weights = scores if router.scoring == "sigmoid" else logits.softmax(1)
        scores = self.add_bias(scores, router.bias) if router.bias else scores
        chosen = self.choose(scores, router)
        weights = weights.gather(1, chosen)
        if router.normalize:
            weights = weights / (weights.sum(1, keepdim=True) + 1e-20)
        return Routing(scores, chosen, self.scale(weights, router.scale))

    def choose(self, scores: Tensor, router: Router) -> Tensor:
        if router.kept_groups < router.groups:
            grouped = scores.unflatten(1, (router.groups, -1))
            sums = grouped.topk(2).values.sum(2)
            kept = sums.topk(router.kept_groups).indices
            penalties = torch.full_like(sums, -torch.inf).scatter_(1, kept, 0.0)
            scores = (grouped + penalties[..., None]).flatten(1)
        return scores.topk(router.top_k).indices
