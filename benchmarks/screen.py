"""How many of the ten largest exact effects `top=24` measures, on ten draws of the main workload.

An argument is the first seed.
"""

import sys

import numpy as np
from workloads import Workload

import circuits

if __name__ == "__main__":
    model, first = circuits.load("gpt2", device="cpu"), int(sys.argv[1]) if sys.argv[1:] else 0
    for seed in range(first, first + 10):
        task = Workload(seed=seed).task(model.config.bos_token_id)
        exact, screened = (circuits.patch_heads(model, task, top=top).effects for top in (None, 24))
        held = np.isfinite(screened.flat[np.argsort(-np.abs(exact), axis=None)[:10]]).sum()
        print(f"seed {seed}: top=24 holds {held} of the exact top 10")
