"""Bounds the error of every position, though rounding can flip a choice of experts or tokens.

A backend runs freely, and its choices and the rows that it caches are recorded. The oracle is the
float backend, which the tests hold to transformers, on the weights that spec_reader.py decodes
from the pack. It compares each record with its own value, and is then forced to go on from the
record. So no flip counts as an error, and no position's error reaches another.
"""

import functools
import json
from collections import defaultdict

import numpy as np
import torch
from safetensors import safe_open

import spec_reader
from ktformats.reader import Pack
from ktrt.backends.hybrid.ops import HybridOps
from ktrt.backends.hybrid.outcome import Outcome
from ktrt.backends.hybrid.runner import HybridRunner
from ktrt.backends.native.recorder import NativeOps
from ktrt.backends.native.runner import NativeRunner
from ktrt.backends.reference import ReferenceOps
from ktrt.models import model_of
from tiny_models import INT4_PRODUCT, INT8_PRODUCT, INT8_ROUNDING, row_errors

# Errors add in squares. A layer has seven products, and sharp attention doubles the errors of q
# and k, which makes 13. There are two layers, and the embedding and the head.
GROWTH = np.sqrt(2 * 13 + 2)
# A float32 sum of 256 terms is off by sqrt(256) roundings, and the worst position by thrice that.
FLOAT32 = 3 * 16 * 2**-24 * GROWTH
# Where that tips one input to the next int8 code, later products of the position tip more. At
# worst the two sides then round independently. Most positions have no such flip.
INT8_FLIPS = np.sqrt(2) * INT8_ROUNDING * GROWTH
# Against transformers itself, the weights' rounding counts too. Only experts have four bits. In
# each of two layers they have three products, and give a quarter of the last state's variance.
INT8_MEDIAN = INT8_PRODUCT * GROWTH
INT4_MEDIAN = np.hypot(INT8_MEDIAN, INT4_PRODUCT * np.sqrt(2 * 3 / 4))


def median_for(bits):
    """Each bit less doubles the experts' error, and a preset's other matrices have three more."""
    return INT8_MEDIAN if bits > 4 else INT4_MEDIAN * 2 ** (4 - bits)


_hadamard = functools.cache(lambda size: torch.from_numpy(spec_reader.hadamard(size)))


def _rotated(rows, rotation):
    """Products are torch's, since numpy's threads spin on a busy machine."""
    if not rotation.startswith("hadamard"):
        return rows
    size = int(rotation.removeprefix("hadamard"))
    return (torch.from_numpy(rows.reshape(-1, size)) @ _hadamard(size)).numpy().reshape(rows.shape)


class DecodedPack:
    def __init__(self, path):
        self.model, self._path = model_of(Pack(path)), path
        self.entry = json.loads((path / "manifest.json").read_text())["tensors"].get
        self._stored = functools.cache(functools.partial(spec_reader.stored_weights, path))

    def weights(self, name):
        entry, stored = self.entry(name), self._stored(name)
        if entry["layout"] == "plain":
            return stored
        outputs, inputs = entry["shape"][-2:]
        return _rotated(stored, entry["rotation"])[:, :outputs, :inputs]

    def read(self, weight, expert=0, rows=slice(None)):
        values = self.weights(weight.name)
        return (values[expert] if values.ndim == 3 else values)[rows].astype(np.float32)

    def logits(self, tokens):
        """Nothing is forced or rounded."""
        return self.model(ReferenceOps(self, [tokens])).numpy()

    def runs_as_bf16(self, name):
        """The CPU has no kernel for Marlin's eight bits, and makes a copy."""
        return (self.entry(name)["layout"], self.entry(name)["encoding"]) == (
            "marlin",
            "int8-grouped",
        )

    def product(self, x, name, expert):
        """The inputs are rounded to int8 where formats/SPEC.md says that the CPU does."""
        entry, matrix = self.entry(name), self._stored(name)[expert]
        width = matrix.shape[1]
        x = np.pad(x.astype(np.float64), ((0, 0), (0, width - x.shape[1])))
        x = _rotated(x, entry["rotation"])
        if entry["rotation"] == "permutation":
            with safe_open(self._path / entry["file"], "np") as file:
                order = file.get_tensor(f"{name}.order")[expert]
            order = np.r_[order, len(order) : width]
            x, matrix = x[:, order], matrix[:, order]
        if self.runs_as_bf16(name):
            matrix = torch.from_numpy(matrix).bfloat16().double().numpy()
        elif entry["encoding"].startswith(("int", "trellis")):
            run = 32 if entry.get("grouping") else width
            if entry["layout"] == "kt":  # Each node rounds its own slice.
                run = width // entry["numa_nodes"] if name.endswith("down") else width
            runs = x.reshape(len(x), -1, run)
            steps = np.abs(runs).max(2, keepdims=True).clip(1e-30) / 127
            x = (np.rint(runs / steps) * steps).reshape(x.shape)
        return (torch.from_numpy(x) @ torch.from_numpy(matrix).T)[:, : entry["shape"][-2]].float()


decoded = functools.lru_cache(3)(DecodedPack)


class ForcedOps(ReferenceOps):
    """`records[name][position]` is a backend's row. `errors[name]` says how far each is off."""

    def __init__(self, pack, tokens, records, int8_inputs):
        super().__init__(pack, [tokens])
        self._pack, self._records, self._int8_inputs = pack, records, int8_inputs
        self.errors = {}

    def embed(self, table, scale):
        rows = super().embed(table, 1.0)  # Every backend looks them up on the CPU.
        return scale * (rows.bfloat16().float() if self._pack.runs_as_bf16(table.name) else rows)

    def multiply(self, x, weight, expert):
        if not self._int8_inputs:
            return super().multiply(x, weight, expert)
        return self._pack.product(x.numpy(), weight.name, expert)

    def choose(self, scores, router):
        """If the rule is kept and the scores are close, only a near tie can flip."""
        name, chosen = router.weight.name, super().choose(scores, router)
        by_rule = super().choose(self._forced(f"{name} scores", scores), router)
        at, theirs = self._recorded(name)
        assert torch.equal(theirs.long().sort().values, by_rule[at].sort().values), name
        chosen[at] = theirs.long()
        return chosen

    def select_tokens(self, q, k, head_weights, keys, top_k):
        k = self._forced(f"{keys.name} k", k).half().float()
        heads = q.unflatten(1, (-1, keys.width))
        selection, gaps = super().select_tokens(q, k, head_weights, keys, top_k), [0.0]
        for at in range(len(q)):
            theirs = torch.from_numpy(self._records[keys.name][at][: min(at + 1, top_k)]).long()
            left_out = torch.ones(at + 1, dtype=torch.bool).index_fill_(0, theirs, False)
            assert left_out.sum() == at + 1 - len(theirs), f"{keys.name} repeats a token at {at}"
            if left_out.any():
                scores = head_weights[at] @ (heads[at] @ k[: at + 1].T).relu()
                # Two tokens change places only if one's score is off by half their gap, and the
                # worst of a row's scores is off by about 3 times their root mean square error.
                gap = scores[left_out].max() - scores[theirs].min()
                gaps.append(float(gap.relu() / 2 / 3 / scores.square().mean().sqrt()))
                selection[at] = theirs
        self.errors[keys.name] = np.array(gaps)
        return selection

    def attention(self, q, k, v, state, scale):
        k, v = self._forced(f"{state.name} k", k), self._forced(f"{state.name} v", v)
        return super().attention(q, k.half().float(), v.half().float(), state, scale)

    def latent_attention(self, q, q_rope, latent, k_rope, how, selection):
        """This is absorbed, as in the kernels, since that decides which inputs are rounded."""
        latent = self._forced(f"{how.cache.name} latent", latent)
        k_rope = self._forced(f"{how.cache.name} k_rope", k_rope)
        cache, heads, out = torch.cat([latent, k_rope], 1).half().float(), how.keys.experts, []
        seen = torch.ones(len(q), len(q), dtype=torch.bool).tril()
        if selection is not None:
            seen &= torch.zeros_like(seen).scatter_(1, selection, True)
        for head, (nope, rope) in enumerate(
            zip(q.chunk(heads, 1), q_rope.chunk(heads, 1), strict=True)
        ):
            scores = torch.cat([self.multiply(nope, how.keys, head), rope], 1) @ cache.T
            mixed = (scores * how.scale).masked_fill(~seen, -torch.inf).softmax(1) @ cache
            out.append(self.multiply(mixed[:, : latent.shape[1]], how.values, head))
        return torch.cat(out, 1)

    def conv_silu(self, x, weight, state):
        return super().conv_silu(self._forced(state.name, x), weight, state)

    def _recorded(self, name):
        """The last sublayer has records only where logits were wanted."""
        at = [position for position in self._records[name] if position < len(self._tokens)]
        return at, torch.from_numpy(np.stack([self._records[name][position] for position in at]))

    def _forced(self, name, own):
        at, theirs = self._recorded(name)
        # A row of a few numbers may be small by chance, so the measure is the usual row's length.
        usual = own.square().sum(1).mean().sqrt()
        self.errors[name] = ((theirs - own[at]).norm(dim=1) / usual).numpy()
        return own.index_put((torch.tensor(at),), theirs)


class Recorder:
    """Records for every runner that starts after it. It changes none of their results."""

    def __init__(self, monkeypatch):
        self._by_slot = defaultdict(lambda: defaultdict(dict))
        self._patch, start = monkeypatch.setattr, Outcome.__init__

        def start_with_ops(outcome, model, ops):
            start(outcome, model, ops)
            outcome.ops = ops

        self._patch(Outcome, "__init__", start_with_ops)
        self._keep_values(NativeOps)
        self._keep_values(HybridOps)
        self._read_values(NativeRunner, lambda runner: runner._ops, lambda rows: rows.array())
        self._read_values(HybridRunner, lambda runner: runner._latest.ops, _to_array)

    def assert_close(self, found, path, tokens, worst, median, int8_inputs=True, slot=None):
        """`found` has the logits of the last tokens. `slot` tells the sequences of a batch apart.

        Logits, scores and cached rows are off by under `worst` at every position.
        """
        ops = ForcedOps(decoded(path), tokens, self._by_slot[slot], int8_inputs)
        expected = decoded(path).model(ops).numpy()[-len(found) :]
        for name, errors in (ops.errors | {"logits": row_errors(found, expected)}).items():
            assert errors.max() < worst, name
            assert np.median(errors) < median, name

    def _keep_values(self, ops_class):
        """A value that is kept has a buffer to itself, which each replay of the step fills anew."""

        def wrap(operation, named):
            run = getattr(ops_class, operation)

            def keeping(ops, *given):
                out = run(ops, *given)
                for name, value in named(out, *given).items():
                    outputs_only = (value if ops_class is NativeOps else ops).outputs_only
                    vars(ops).setdefault("kept", []).append((name, value, outputs_only))
                return out

            self._patch(ops_class, operation, keeping)

        def choose(out, scores, router):
            return {router.weight.name: out, f"{router.weight.name} scores": scores}

        def select_tokens(out, q, k, head_weights, keys, top_k):
            return {keys.name: out, f"{keys.name} k": k}

        def attention(out, q, k, v, state, scale):
            return {f"{state.name} k": k, f"{state.name} v": v}

        def latent_attention(out, q, q_rope, latent, k_rope, how, selection):
            return {f"{how.cache.name} latent": latent, f"{how.cache.name} k_rope": k_rope}

        def conv_silu(out, x, weight, state):
            return {state.name: x}

        for named in (choose, select_tokens, attention, latent_attention, conv_silu):
            wrap(named.__name__, named)

    def _read_values(self, runner_class, ops_of, to_array):
        run = runner_class.run

        def reading(runner, tokens, spans):
            logits = run(runner, tokens, spans)
            for name, value, outputs_only in ops_of(runner).kept:
                places = [
                    (span.slot, span.start + row)
                    for span in spans
                    for row in range(span.length - span.outputs if outputs_only else 0, span.length)
                ]
                rows = to_array(value)[: len(places)].copy()
                for (slot, at), row in zip(places, rows, strict=True):
                    self._by_slot[None][name][at] = self._by_slot[slot][name][at] = row
            return logits

        self._patch(runner_class, "run", reading)


def _to_array(tensor):
    return tensor.cpu().numpy()
