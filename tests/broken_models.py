"""Ways to break one feature of our model, and the parts to compare with transformers."""

import functools
import math
import shutil
from dataclasses import replace
from fnmatch import fnmatchcase

import numpy as np
import torch
from torch.nn import functional

import mtp_layers
import tiny_models
from ktconvert.sources import open_source
from ktrt.backends import reference
from ktrt.backends.reference import ReferenceOps
from ktrt.models.blocks import Attention, LatentAttention, Moe
from ktrt.ops import FINAL_NORM, MTP_INPUT
from tiny_models import edit_json, random_tokens

TOKENS = random_tokens(96)  # More than an indexer keeps, or a window holds.
# Two of DeepSeek-V4's longest groups, and Qwen's EOS, after which its n-grams start again.
LONG_TOKENS = [*TOKENS[:50], tiny_models.COMMON["eos_token_id"], *random_tokens(210, seed=1)]
COORDINATES = np.random.default_rng(0).integers(20, size=(len(TOKENS), 3))
GRID = 2, 3


class Ours:
    """Our model of a checkpoint. A fault in code or settings must come before `model` is used."""

    def __init__(self, path, monkeypatch, folders):
        self.path, self.patch, self.folders, self.edits = path, monkeypatch.setattr, folders, {}

    @functools.cached_property
    def source(self):
        return open_source(str(self.path))

    @property
    def model(self):
        return self.source.model

    def blocks(self, kind):
        layers = [*self.model.layers, *([self.model.mtp.layer] if self.model.mtp else [])]
        return [s.block for layer in layers for s in layer.sublayers if isinstance(s.block, kind)]

    def read(self, weight, expert=0, rows=slice(None)):
        values = self.source.read(weight, expert, rows)
        for pattern, edit in self.edits.items():
            if fnmatchcase(weight.name, pattern):
                values = np.ascontiguousarray(edit(values))
        return values


# Each of these runs one part of transformers' model, and the same part of ours.
def text_logits(model, tokens=TOKENS):
    return tiny_models.logits(model, tokens), lambda ours: ours.model(ReferenceOps(ours, [tokens]))


long_logits = functools.partial(text_logits, tokens=LONG_TOKENS)
logits_past_eos = functools.partial(text_logits, tokens=LONG_TOKENS[: len(TOKENS)])


def mrope_logits(model):
    """Text has one position on all three axes, which would hide M-RoPE."""
    places = torch.from_numpy(COORDINATES.T[:, None])
    features = model.get_decoder()(torch.tensor([TOKENS]), position_ids=places).last_hidden_state
    expected = model.lm_head(features)[0].numpy()
    return expected, lambda ours: ours.model(ReferenceOps(ours, [TOKENS], COORDINATES))


def mtp_logits(model):
    def run(ours):
        ours.model(ReferenceOps(ours, [TOKENS]), (seen := {}).__setitem__)
        hidden = seen.get(MTP_INPUT, seen[FINAL_NORM])[:-1]
        return ours.model.mtp(ReferenceOps(ours, [TOKENS[1:]], previous_hidden=hidden))

    return mtp_layers.logits(model, TOKENS), run


def image_rows(model):
    patches = 4 * GRID[0] * GRID[1]
    pixels = torch.randn(patches, 3 * 2 * 14 * 14, generator=torch.Generator().manual_seed(0))
    grid = torch.tensor([[1, 2 * GRID[0], 2 * GRID[1]]])

    def run(ours):
        rows, tower = pixels, ours.model.tower
        for stage in tower.stages:
            rows = torch.from_numpy(stage.inputs(rows.numpy()))
            places = tower.coordinates(*GRID) if stage.whole else None
            rows = stage.block(ReferenceOps(ours, [[0] * len(rows)], places), rows)
        return rows

    return torch.cat(model.model.get_image_features(pixels, grid).pooler_output).numpy(), run


# Each of these makes a fault.
def code(*target_and_value):
    return lambda ours: ours.patch(*target_and_value)


def setting(section=None, **changes):
    """Our model reads these in place of the config's own."""

    def edit(config):
        outer = config if section == "vision_config" else config.get("text_config", config)
        (outer[section] if section else outer).update(changes)

    def fault(ours):
        ours.path = shutil.copytree(ours.path, ours.folders.mktemp("edited") / "model")
        edit_json(ours.path / "config.json", edit)

    return fault


rope_setting = functools.partial(setting, "rope_parameters")


def weights(pattern, edit):
    """The pattern is for names in a pack."""
    return lambda ours: ours.edits.update({pattern: edit})


def zeroed(pattern):
    return weights(pattern, np.zeros_like)


def operation(name, broken):
    """`broken` takes the sound operation, and then its arguments."""
    sound = getattr(ReferenceOps, name)
    return code(ReferenceOps, name, lambda ops, *x: broken(functools.partial(sound, ops), *x))


def argument(name, index, change):
    def broken(run, *given):
        return run(*given[:index], change(given[index]), *given[index + 1 :])

    return operation(name, broken)


def field(name, index, **changes):
    """Changes what describes the operation, which is one of its arguments."""
    return argument(name, index, lambda old: replace(old, **changes))


def function(name, other):
    return argument("apply", 1, lambda old: other if old == name else old)


def norm(pattern, broken):
    """`broken` is as for an `operation`. The pattern "" is for the norms that have no gains."""

    def some_broken(run, x, weight, eps, length=0):
        given = x, weight, eps, length
        return (
            broken(run, *given)
            if fnmatchcase(weight.name if weight else "", pattern)
            else run(*given)
        )

    return operation("rms_norm", some_broken)


def skipped_norm(pattern):
    return norm(pattern, lambda run, x, *_: x)


def norm_eps(pattern, wrong):
    return norm(pattern, lambda run, x, weight, _, length: run(x, weight, wrong, length))


def norm_over(pattern, length):
    """The norm keeps its gain, and takes its mean over runs of another length, or whole rows."""

    def broken(run, x, weight, eps, _):
        gains = run(torch.ones_like(x), weight, 0)
        return gains * run(x, None, eps, length or x.shape[1])

    return norm(pattern, broken)


def blocks(kind, **changes):
    """A change is the new value of an attribute, or a function of the old one."""

    def fault(ours):
        for block in ours.blocks(kind):
            for name, change in changes.items():
                setattr(block, name, change(getattr(block, name)) if callable(change) else change)

    return fault


def router(**changes):
    return blocks(Moe, router=lambda old: replace(old, **changes))


def rope(change):
    return operation("rope", lambda run, x, old, head_dim: run(x, change(old), head_dim))


def window(change):
    def resized(cache):
        return replace(cache, kind=cache.kind._replace(window=change(cache.kind.window)))

    return blocks(Attention, cache=resized)


def activation(**changes):
    return argument_of(reference, "activate", lambda how, *x: (replace(how, **changes), *x))


def argument_of(module, name, change):
    sound = getattr(module, name)
    return code(module, name, lambda *given: sound(*change(*given)))


def unclamped(routed):
    def broken(run, x, gated, routing):
        if bool(routing) == routed:
            gated = replace(gated, activation=replace(gated.activation, limit=math.inf))
        return run(x, gated, routing)

    return operation("experts", broken)


def one_decay_for_each_head(run, *given):
    logs = run(*given)
    return logs.mean(2, keepdim=True).expand_as(logs)


def undilated(taps):
    """Moves the four taps, which are three tokens apart, to the four latest tokens."""
    return np.pad(taps.reshape(10, -1)[::3], ((6, 0), (0, 0))).ravel()


def without_overlap(x, logits, state):
    own = (rows[:, state.width :] if state.overlap else rows for rows in (x, logits))
    return *(rows.contiguous() for rows in own), replace(state, overlap=False)


def first_heads_choice(run, q, k, keys, top_k, how):
    chosen = run(q, k, keys, top_k, how).unflatten(1, (-1, how.heads))
    return chosen[..., :1].expand_as(chosen).flatten(1)


def no_sinks(pattern):
    return weights(pattern, lambda sinks: sinks - 100)


def uniform(pattern):
    return weights(pattern, np.ones_like)


def not_plus_one(*patterns):
    return {f"{each} not plus one": weights(each, lambda gain: gain - 1) for each in patterns}


def skipped_norms(*patterns):
    return {f"no {each}": skipped_norm(each) for each in patterns}


def head_from_embedding(ours):
    ours.model.head = ours.model.embedding


def head_untied(ours):
    """The checkpoint has no other head, so the fault gives it that of the neighbouring token."""
    ours.patch(ours.model, "head", head := replace(ours.model.head))
    read = ours.read
    ours.read = lambda weight, *at: np.roll(read(weight, *at), int(weight is head), 0)


def indexer_without_rope(ours):
    width = ours.blocks(LatentAttention)[0].indexer.keys.width
    operation("rope", lambda run, x, how, dim: x if dim == width else run(x, how, dim))(ours)


def biased_weights(run, x, how):
    routing = run(x, how)
    picked = routing.scores.gather(1, routing.chosen)
    return replace(routing, weights=how.scale * picked / picked.sum(1, keepdim=True))


def unweighted(run, x, gated, routing):
    even = routing and replace(routing, weights=torch.ones_like(routing.weights) / 2)
    return run(x, gated, even)


def newest_input_only(kernel):
    return np.where(np.arange(len(kernel)) < len(kernel) * 3 // 4, np.float32(0), kernel)


def tiled_heads(x, state):
    unit = functional.normalize(x.unflatten(1, (state.key_heads, -1)), dim=2)
    return unit.repeat(1, state.heads // state.key_heads, 1)


def unnormalized_heads(x, state):
    heads = x.unflatten(1, (state.key_heads, -1)) * state.key_dim**-0.5
    return heads.repeat_interleave(state.heads // state.key_heads, dim=1)


def first_embedding_zeroed(run, x, y):
    return run(x.index_fill(0, torch.tensor(0), 0), y)


def groups_by_their_best(run, scores, how):
    grouped = scores.unflatten(1, (how.groups, -1))
    dropped = grouped.amax(2).topk(how.groups - how.kept_groups, largest=False).indices
    penalties = torch.zeros(grouped.shape[:2]).scatter(1, dropped, -torch.inf)
    return (grouped + penalties[..., None]).flatten(1).topk(how.top_k).indices


def biases(prefix, names):
    return {f"no {name} bias": zeroed(f"{prefix}.{name}_bias") for name in names}


def qk_norms(wrong_length):
    names = [f"{each}_norm" for each in "qk"]
    faults = {f"no {name}": skipped_norm(f"*attention.{name}") for name in names}
    return faults | {f"{n} over other runs": norm_over(f"*.{n}", wrong_length) for n in names}
