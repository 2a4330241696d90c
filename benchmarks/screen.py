"""How many of the ten largest exact effects `top=24` measures, on each real model.

Arguments are the first seed, and how many. The screen's rule was chosen on seeds 0 to 5.
"""

import sys
import warnings

import numpy as np
import tasks
from workloads import Workload

import circuits

MODELS = (
    "gpt2",
    "distilbert/distilgpt2",
    "EleutherAI/pythia-70m",
    "HuggingFaceTB/SmolLM2-135M",
    "HuggingFaceTB/SmolLM2-135M-Instruct",
)


def sweeps(model, seed: int) -> list[tuple[circuits.Task, str]]:
    """Repeats, denoised and noised, and indirect objects."""
    repeats = Workload(seed=seed).task(model.tokenizer.bos_token_id)
    return [(repeats, "denoise"), (repeats, "noise"), (tasks.ioi(model, 6, seed), "denoise")]


if __name__ == "__main__":
    warnings.simplefilter("ignore", circuits.CircuitsWarning)
    first, count = map(int, sys.argv[1:]) if sys.argv[1:] else (100, 4)
    for name in MODELS:
        model, held, measured = circuits.load(name, device="cpu"), [], []
        for task, direction in (sweep for seed in range(first, first + count) for sweep in sweeps(model, seed)):
            exact, screened = (circuits.patch_heads(model, task, direction, top).effects for top in (None, 24))
            held.append(int(np.isfinite(screened.flat[np.argsort(-np.abs(exact), axis=None)[:10]]).sum()))
            measured.append(int(np.isfinite(screened).sum()))
        print(f"{name}: holds {held} of the exact top 10, and measures {measured} of {exact.size} heads", flush=True)
