"""The slow and obvious way to do each intervention, with the library's own hooks. It shares no code with ours."""

import warnings
from contextlib import suppress

import numpy as np
import torch

HOOKS = {"z": "attn.hook_z", "q": "attn.hook_q", "k": "attn.hook_k", "v": "attn.hook_v"}
HOOKS |= {
    "resid": "hook_resid_pre",
    "resid_post": "hook_resid_post",
    "mlp": "hook_mlp_out",
    "pattern": "attn.hook_pattern",
}


class Seen(Exception):
    """Ends a run once it has shown what it was for."""


def at_positions(logits, task):
    return logits[torch.arange(len(logits))[:, None], task.positions.expand(task.answers.shape)]


def metric(logits, task):
    logits = at_positions(logits, task)
    if task.wrong_answers is None:
        return logits.log_softmax(-1).gather(-1, task.answers[..., None]).mean((1, 2))
    return (logits.gather(-1, task.answers[..., None]) - logits.gather(-1, task.wrong_answers[..., None])).mean((1, 2))


def name(site, layer):
    return f"blocks.{layer}.{HOOKS[site]}"


@torch.no_grad()
def activation(model, tokens, hook_name, hooks=()):
    seen = []

    def keep_and_stop(value, hook):
        seen.append(value.clone())
        raise Seen

    with suppress(Seen):
        model.run_with_hooks(tokens, fwd_hooks=[*hooks, (hook_name, keep_and_stop)])
    return seen[0]


def setter(index, source, shape=None):
    def hook(value, hook):
        changed = value.clone().reshape(shape or value.shape)
        changed[index] = source.reshape(changed.shape)[index]
        return changed.reshape(value.shape)

    return hook


def side_by_side(hooks):
    """A hook for a batch that holds one copy of the prompts for each of these hooks."""

    def on_each_copy(value, hook):
        return torch.cat([change(copy, hook) for change, copy in zip(hooks, value.chunk(len(hooks)), strict=True)])

    return on_each_copy


def column(index):
    return slice(None), slice(None), index


@torch.no_grad()
def effect(model, task, base, hooks):
    return (metric(model.run_with_hooks(base, fwd_hooks=hooks), task) - metric(model(base), task)).numpy()


@torch.no_grad()
def sweep(model, task, site="z", direction="denoise"):
    """[layer, column, example]"""
    base, other = (task.corrupt, task.clean) if direction == "denoise" else (task.clean, task.corrupt)
    layers, unpatched = [], metric(model(base), task)
    for layer in range(model.cfg.n_layers):
        at = name(site, layer)
        if site in "qk" and model.cfg.architecture == "Olmo2ForCausalLM":  # Its norm spans all heads.
            at, width = f"blocks.{layer}.attn.{site}_norm.hook_out", model.cfg.d_head
            source = activation(model, other, at).unflatten(-1, (-1, width))
        else:
            source = activation(model, other, at)
        if site in ("resid", "mlp"):
            hooks = [setter((slice(None), p), source, (*base.shape, -1)) for p in range(base.shape[1])]
        else:
            hooks = [setter(column(head), source, source.shape) for head in range(source.shape[2])]
        runs = model.run_with_hooks(base.repeat(len(hooks), 1), fwd_hooks=[(at, side_by_side(hooks))]).chunk(len(hooks))
        layers.append([(metric(logits, task) - unpatched).numpy() for logits in runs])
    return np.array(layers)


def resampling(model, source, heads):
    """Hooks that give these heads their outputs on the tokens `source`."""
    at = {name("z", layer): [head for own, head in heads if own == layer] for layer, _ in heads}
    return [(hook, setter(column(chosen), activation(model, source, hook))) for hook, chosen in at.items()]


def cut(model, base, source, senders, receivers, into):
    """A path into receivers of one layer, in whole runs: the change in the senders' layers' outputs is added to the
    receivers' layer's input; the projection that results is given to that layer's attention; and the receivers' z
    is kept. Returns the hooks that put it in, and the layer's pattern."""
    (layer,), change = {layer for layer, _ in receivers}, 0
    for hook in resampling(model, source, senders):
        written = hook[0].replace("attn.hook_z", "hook_attn_out")
        change = change + activation(model, base, written, [hook]) - activation(model, base, written)
    projected = activation(model, base, name(into, layer), [(name("resid", layer), lambda value, hook: value + change)])
    fed = [(name(into, layer), lambda value, hook: projected)]
    z, pattern = (activation(model, base, name(site, layer), fed) for site in ("z", "pattern"))
    return [(name("z", layer), setter(column([head for _, head in receivers]), z))], pattern


def path(model, task, sender, receiver, into):
    """Noising."""
    return effect(model, task, task.clean, cut(model, task.clean, task.corrupt, [sender], [receiver], into)[0])


def direct(model, tokens, layer, head):
    """The logits that a head adds when the norms' scales, and all that comes after it, are frozen."""
    post = [f"blocks.{layer}.ln1_post.hook_scale"] if "ln1_post" in model.blocks[layer].submodules else []
    later = [f"blocks.{at}.hook_attn_out" for at in range(layer + 1, model.cfg.n_layers)]
    frozen = [*post, *later, *(name("mlp", at) for at in range(layer, model.cfg.n_layers)), "ln_final.hook_scale"]
    hooks = [(at, setter(..., activation(model, tokens, at))) for at in frozen]
    silenced = (name("z", layer), lambda value, hook: value * (torch.arange(value.shape[2]) != head)[:, None])
    with warnings.catch_warnings(action="ignore"):
        without = activation(model, tokens, "unembed.hook_out", [*hooks, silenced])
    return activation(model, tokens, "unembed.hook_out") - without
