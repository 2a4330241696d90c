"""Direct logit attribution: what each head writes straight to the logits, through no later layer."""

from functools import partial

import numpy as np
import torch
from einops import einsum
from jaxtyping import Float

from circuits.probe.model import folding, footprint, trials
from circuits.probe.model.wiring import Wiring
from circuits.probe.tasks import batching
from circuits.probe.tasks.task import Task, require_fit


def direct_logits(wiring: Wiring, task: Task) -> Float[np.ndarray, "layer head example"]:
    """On the clean prompts, the logits added to the answer over the wrong answer, or else over the average token.

    Norms divide by what they divide by in that run, so the parts add up to the logits before any soft cap.
    """
    require_fit(task, wiring)
    trials.require_additive(wiring, "direct logit attribution")
    last = ("resid_post", wiring.n_layers - 1)
    sites, found = [*wiring.everywhere("z"), last], np.empty((wiring.n_layers, wiring.n_heads, len(task)))
    for indices, part in batching.parts(
        wiring, task, partial(footprint.recording_bytes, wiring, sites), footprint.budget(wiring)
    ):
        record, hooks = wiring.recording(sites)
        wiring.run(part.clean, hooks)
        read = torch.arange(len(part), device=wiring.device)[:, None], part.positions
        direction = folding.token_directions(wiring, part.answers)
        if part.wrong_answers is not None:
            direction -= folding.token_directions(wiring, part.wrong_answers)
        direction /= folding.scale(wiring.norm("final"), record[last][read])[..., None]

        layers = []
        for layer in range(wiring.n_layers):
            z = record["z", layer][read]
            scaled = direction / folding.post_scale(wiring, layer, z)[..., None]
            wanted = einsum(scaled, folding.writer(wiring, layer), "batch n d, head d_head d -> batch n head d_head")
            layers.append((wanted * z).sum(-1).mean(1).T)
        found[..., indices] = torch.stack(layers).cpu().numpy()
    return found
