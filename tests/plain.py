"""The slow and obvious way to do each intervention, with the library's own hooks. It shares no code with ours."""

import numpy as np
import torch

HOOKS = {"z": "attn.hook_z", "q": "attn.hook_q", "k": "attn.hook_k", "v": "attn.hook_v"}
HOOKS |= {"resid": "hook_resid_pre", "mlp": "hook_mlp_out"}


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
    model.run_with_hooks(tokens, fwd_hooks=[*hooks, (hook_name, lambda value, hook: seen.append(value.clone()))])
    return seen[0]


def setter(index, source, shape=None):
    def hook(value, hook):
        changed = value.clone().reshape(shape or value.shape)
        changed[index] = source.reshape(changed.shape)[index]
        return changed.reshape(value.shape)

    return hook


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
        source = activation(model, other, name(site, layer))
        if site in ("resid", "mlp"):
            hooks = [setter((slice(None), p), source, (*base.shape, -1)) for p in range(base.shape[1])]
        else:
            hooks = [setter(column(head), source) for head in range(source.shape[2])]
        runs = (model.run_with_hooks(base, fwd_hooks=[(name(site, layer), hook)]) for hook in hooks)
        layers.append([(metric(logits, task) - unpatched).numpy() for logits in runs])
    return np.array(layers)


def path(model, task, sender, receiver, into):
    """Noising, in four whole runs: the change in the sender's layer's output is added to the receiver's layer's
    input; the projection that results is given to that layer's attention; and the receiver's z is kept."""
    base, (layer, head) = task.clean, receiver
    resampled = (name("z", sender[0]), setter(column(sender[1]), activation(model, task.corrupt, name("z", sender[0]))))
    written = f"blocks.{sender[0]}.hook_attn_out"
    change = activation(model, base, written, [resampled]) - activation(model, base, written)
    projected = activation(model, base, name(into, layer), [(name("resid", layer), lambda value, hook: value + change)])
    z = activation(model, base, name("z", layer), [(name(into, layer), lambda value, hook: projected)])
    return effect(model, task, base, [(name("z", layer), setter(column(head), z))])
