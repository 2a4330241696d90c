"""Times a sweep over every head's output beside TransformerLens and nnsight, and checks that all agree.

Name workloads as arguments to run only those.
"""

import importlib.util
import sys
from functools import partial

import numpy as np
import torch
import transformers
from timing import alternating, matrix_product_peak
from torch.utils.flop_counter import FlopCounterMode
from workloads import WORKLOADS, Workload, with_nnsight, with_transformer_lens

import circuits

TOLERANCE = 1e-4
PEER = "TransformerLens"
METHODS = {
    PEER: with_transformer_lens,
    "nnsight": with_nnsight,
    "circuits": lambda model, task: circuits.patch_heads(model, task).effects,
    "circuits, top=24": lambda model, task: circuits.patch_heads(model, task, top=24).effects,
}


def prepare(workload: Workload, method: str):
    if method == "nnsight":
        model = transformers.AutoModelForCausalLM.from_pretrained(workload.model)
    else:
        model = circuits.load(workload.model, device="cpu")
    task = workload.task(model.config.bos_token_id)
    importlib.import_module(circuits.patch_heads.__module__)
    for _ in range(3):
        model(task.clean[:4])
    return partial(METHODS[method], model, task)


def counting(workload: Workload):
    sweep = prepare(Workload(**vars(workload) | {"pairs": 1}), "circuits")

    def count() -> int:
        with FlopCounterMode(display=False) as counter:
            sweep()
        return workload.pairs * counter.get_total_flops()

    return count


def flops(workload: Workload) -> int:
    """Of our sweep, counted by torch on one pair. Not in this process, whose peak memory later ones would inherit."""
    return alternating({"": (counting, workload)}, rounds=1)[""].result


def main(names: list[str]) -> int:
    peak, agreed = matrix_product_peak(), True
    print(f"{torch.get_num_threads()} threads; matrix-product peak {peak / 1e9:.0f} GFLOP/s")
    print(f"{'workload':<9}{'method':<18}{'seconds':>8}{'speed':>24}{'peak GB':>9}{'of peak':>9}{'difference':>12}")
    for name in names or WORKLOADS:
        workload, methods = WORKLOADS[name], [PEER, "circuits", *["circuits, top=24"] * (name == "main")]
        runs = alternating({method: (prepare, workload, method) for method in methods}, workload.rounds)
        if name == "main" and importlib.util.find_spec("nnsight"):
            runs |= alternating({"nnsight": (prepare, workload, "nnsight")}, rounds=1)
        for method, run in runs.items():
            difference = np.nanmax(np.abs(run.result - runs[PEER].result))
            agreed &= bool(difference < TOLERANCE)
            share = f"{flops(workload) / run.seconds / peak:.0%}" if method == "circuits" else ""
            speed = "" if method == PEER else run.speed(runs[PEER])
            print(f"{name:<9}{method:<18}{run.seconds:8.1f}{speed:>24}{run.peak_gb:9.2f}{share:>9}{difference:12.1e}")
        if name == "main":
            few, many = runs["circuits"], alternating({"": (prepare, Workload(pairs=40), "circuits")}, rounds=1)[""]
            print(
                f"  ten times the examples: {many.seconds / few.seconds:.1f} times the time, "
                f"{many.peak_gb / few.peak_gb:.2f} times the peak memory"
            )
    print("All methods agree" if agreed else "The methods DISAGREE", f"at a tolerance of {TOLERANCE}.")
    return 0 if agreed else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
