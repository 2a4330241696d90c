"""Direct logit attribution: what each head writes straight to the logits, through no later layer."""

from functools import partial

import numpy as np
import torch
from einops import einsum
from jaxtyping import Float

from circuits.errors import require
from circuits.probe.model import folding, footprint
from circuits.probe.model.wiring import Wiring
from circuits.probe.tasks import batching
from circuits.probe.tasks.task import Task, require_fit


def direct_logits(wiring: Wiring, task: Task) -> Float[np.ndarray, "layer head example"]:
    """On the clean prompts, the logits added to the answer over the wrong answer, or else over the average token.

    Norms divide by what they divide by in that run, so the parts add up to the logits before any soft cap.
    """
    require_fit(task, wiring)
    folding.require_foldable(wiring, "direct logit attribution")
    last = ("resid_post", wiring.n_layers - 1)
    sites, found = [*wiring.everywhere("z"), last], np.full((wiring.n_layers, wiring.n_heads, len(task)), np.nan)
    for indices, part in batching.parts(
        wiring, task, partial(footprint.recording_bytes, wiring, sites), footprint.budget(wiring)
    ):
        record, hooks = wiring.recording(sites)
        wiring.run(part.clean, hooks)
        read = torch.arange(len(part), device=wiring.device)[:, None], part.positions
        direction = folding.token_directions(wiring, part.answers)
        if part.wrong_answers is not None:
            direction -= folding.token_directions(wiring, part.wrong_answers)
        direction /= folding.norm(wiring, "final").scale(record[last][read])[..., None]

        for _, layer in wiring.everywhere("z"):
            z = record["z", layer][read]
            scaled = direction / folding.post_scale(wiring, layer, z)[..., None]
            wanted = einsum(scaled, folding.writer(wiring, layer), "batch n d, head d_head d -> batch n head d_head")
            found[layer, : z.shape[2]][:, indices] = (wanted * z).sum(-1).mean(1).T.cpu().numpy()
    require(np.isfinite([found[head] for head in wiring.heads]).all(), f"the weights of {wiring.name} are damaged")
    return found
