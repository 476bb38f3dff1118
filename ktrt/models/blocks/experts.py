"""MLPs, and mixtures of them."""

from collections.abc import Callable, Iterable

from ktrt.models.blocks.parts import Block
from ktrt.models.config import Config
from ktrt.models.names import Names, fused
from ktrt.ops import SILU, Activation, Gated, Ops, Role, Router, Stored, Value, Weight

_MIXTRAL_NAMES = {"gate": "w1", "up": "w3", "down": "w2"}


def _shapes(config: Config, width: int, activation: Activation) -> dict[str, tuple[int, int]]:
    if activation.function == "silu":
        config.aside().choice("hidden_act", "silu", "swish")
        config.used["hidden_act"] = "silu"
    hidden = config.size("hidden_size")
    return {"gate": (width, hidden), "up": (width, hidden), "down": (hidden, width)}


class Mlp(Block):
    """The role "expert" is for a model with no experts, whose MLPs are its bulk."""

    def __init__(
        self,
        config: Config,
        names: Names,
        width: int,
        role: Role = "dense",
        gguf_suffix: str = "",
        gate_in_up: bool = False,
        gguf_prefix: str = "ffn_",
        activation: Activation = SILU,
    ) -> None:
        config.require("mlp_bias", False)

        def matrix(name: str, shape: tuple[int, int]) -> Weight:
            stored: list[str | Stored] = [f"{name}_proj.weight", f"{_MIXTRAL_NAMES[name]}.weight"]
            gguf: list[str | Stored] = [f"{gguf_prefix}{name}{gguf_suffix}.weight"]
            if name != "down":
                together = fused("gate_up_proj.weight", shape, int(name == "up"), 2)
                stored = [together] if gate_in_up else [*stored, together]
                gguf = [fused("ffn_up.weight", shape, int(name == "up"), 2)] if gate_in_up else gguf
            return names.weight(name, shape, role, *stored, gguf=gguf)

        gate, up, down = (matrix(*each) for each in _shapes(config, width, activation).items())
        self.gated = Gated(gate, up, down, activation)
        self.weights = self.gated.matrices

    def __call__(self, ops: Ops[Value], x: Value) -> Value:
        return ops.experts(x, self.gated, None)


def softmax_router(config: Config, names: Names, normalize: bool = True, *stored: str) -> Router:
    count = config.size("num_local_experts", limit=4096)
    shape = (count, config.size("hidden_size"))
    ways = (*stored, "gate.weight")
    matrix = names.weight("router", shape, "float", *ways, gguf=["ffn_gate_inp.weight"])
    return Router(matrix, config.size("num_experts_per_tok", limit=count), "softmax", normalize)


def router_bias(names: Names, count: int) -> Weight:
    stored = ("gate.e_score_correction_bias", "e_score_correction_bias", "gate.bias")
    return names.weight("router_bias", (count,), "vector", *stored, gguf=["exp_probs_b.bias"])


def sigmoid_router(config: Config, names: Names) -> Router:
    config.require("scoring_func", "sigmoid")
    config.require("topk_method", "noaux_tc")
    plain = softmax_router(config, names)
    count = plain.weight.shape[0]
    groups = config.size("n_group", 1, limit=count)
    kept = config.size("topk_group", groups, limit=groups)
    if (
        count % groups
        or (groups > 1 and count < 2 * groups)
        or plain.top_k > count // groups * kept
    ):
        raise config.error(
            f"{count} experts in n_group = {groups} groups, of which topk_group = {kept} are kept, "
            f"cannot give num_experts_per_tok = {plain.top_k}"
        )
    bias = router_bias(names, count)
    normalize = config.flag("norm_topk_prob", True)
    scale = config.number("routed_scaling_factor", 1.0)
    return Router(plain.weight, plain.top_k, "sigmoid", normalize, scale, bias, groups, kept)


class Moe(Block):
    """Routed experts, and any `shared` MLP that all tokens use, perhaps behind a sigmoid gate.

    `gate_up` and `down` are a family's own names for fused experts. If they are laid out in another
    way, `stored` gives that for each of the three matrices, by its name and shape.
    """

    router: Router

    def __init__(
        self,
        config: Config,
        names: Names,
        width: int,
        router: Router,
        shared: Mlp | None = None,
        shared_gate: Weight | None = None,
        gate_up: tuple[str, ...] = (),
        down: tuple[str, ...] = (),
        activation: Activation = SILU,
        stored: Callable[[str, tuple[int, ...]], list[Stored]] | None = None,
        biases: tuple[Weight, ...] = (),
    ) -> None:
        count = router.weight.shape[0]

        def stack(name: str, shape: tuple[int, int]) -> Weight:
            def ways(together: Iterable[str]) -> list[Stored]:
                if name == "down":
                    return [Stored(way) for way in together]
                return [fused(way, (count, *shape), int(name == "up"), 2) for way in together]

            own, common = (down, "down_proj") if name == "down" else (gate_up, "gate_up_proj")
            apart = (
                f"experts.{{expert}}.{n}.weight" for n in (f"{name}_proj", _MIXTRAL_NAMES[name])
            )
            usual = [*ways(own), *map(Stored, apart), *ways([f"experts.{common}"])]
            return names.weight(
                name,
                (count, *shape),
                "expert",
                *(stored(name, (count, *shape)) if stored else usual),
                gguf=[
                    f"ffn_{name}_exps.weight",
                    f"ffn_{name}.{{expert}}.weight",
                    *ways([] if name == "down" else ["ffn_gate_up_exps.weight"]),
                ],
            )

        self.router, self.shared, self.shared_gate = router, shared, shared_gate
        stacks = [stack(*each) for each in _shapes(config, width, activation).items()]
        self.gated = self.routed = Gated(stacks[0], stacks[1], stacks[2], activation, biases)
        optional = [*router.weights[1:], *biases, shared_gate, *(shared.weights if shared else [])]
        self.weights = [router.weight, *stacks, *filter(None, optional)]

    def __call__(self, ops: Ops[Value], x: Value) -> Value:
        join = ops.start_experts(x, self.gated, ops.route(x, self.router))
        if not self.shared:
            return join()
        shared = self.shared(ops, x)
        if self.shared_gate:
            shared = ops.times(shared, ops.apply(ops.linear(x, self.shared_gate)[0], "sigmoid"))
        return ops.add(join(), shared, 1.0)
