"""Direct logit attribution: what each head writes straight to the logits, through no later layer."""

import numpy as np
import torch
from einops import einsum
from jaxtyping import Float

from circuits.probe.model import folding, stream
from circuits.probe.model.wiring import Wiring
from circuits.probe.tasks.task import Task, require_fit, subset


def direct_logits(wiring: Wiring, task: Task) -> Float[np.ndarray, "layer head example"]:
    """On the clean prompts, the logits added to the answer over the wrong answer, or else over the average token.

    Norms divide by what they divide by in that run, so the parts add up to the logits before any soft cap.
    """
    require_fit(task, wiring)
    wiring.require_additive("direct logit attribution")
    last, parts = ("resid_post", wiring.n_layers - 1), []
    for rows in stream.batches(*task.clean.shape):
        part = subset(task, rows, wiring.device)
        record, hooks = wiring.recording([*wiring.everywhere("z"), last])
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
        parts.append(torch.stack(layers))
    return torch.cat(parts, dim=-1).double().cpu().numpy()
