"""Times a sweep over every head's output beside TransformerLens and nnsight, and checks that all agree.

Each measurement has a process of its own, one after another, so that peak memory is its own too.
Name workloads as arguments to run only those.
"""

import importlib.util
import multiprocessing
import resource
import sys
import time
import timeit
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass

import numpy as np
import torch
from torch.utils.flop_counter import FlopCounterMode

import circuits

TOLERANCE = 1e-4


@dataclass(frozen=True)
class Workload:
    """Pairs of 33 tokens: BOS, and 16 random tokens twice."""

    model: str = "gpt2"
    pairs: int = 4
    logit_diff: bool = True
    late: bool = False  # The prompts differ in the fourth token from the end, and not in the first half.

    def task(self, bos: int) -> circuits.Task:
        drawn = np.random.default_rng(0).integers(1000, 20000, (self.pairs, 2, 16))
        (segment, other), start = torch.from_numpy(drawn).unbind(1), torch.full((self.pairs, 1), bos)
        clean, corrupt, steps = torch.cat([start, segment, segment], 1), torch.cat([start, other, segment], 1), 15
        if self.late:
            corrupt, steps = clean.clone(), 3
            corrupt[:, -4] = other[:, 0]
        wrong = other[:, -steps:] if self.logit_diff else None
        return circuits.Task(clean, corrupt, torch.arange(32 - steps, 32), segment[:, -steps:], wrong)


WORKLOADS = {
    "main": Workload(),
    "logprob": Workload(logit_diff=False),
    "late": Workload(late=True),
    "smollm2": Workload("HuggingFaceTB/SmolLM2-135M"),
}


def metric(logits: torch.Tensor, task: circuits.Task) -> torch.Tensor:
    logits = logits[:, task.positions]
    if task.wrong_answers is None:
        return logits.log_softmax(-1).gather(-1, task.answers[..., None]).mean()
    return (logits.gather(-1, task.answers[..., None]) - logits.gather(-1, task.wrong_answers[..., None])).mean()


def with_transformer_lens(model, task: circuits.Task) -> np.ndarray:
    from transformer_lens import patching

    _, cache = model.run_with_cache(task.clean, names_filter=lambda name: name.endswith("hook_z"))
    patched = patching.get_act_patch_attn_head_out_all_pos(model, task.corrupt, cache, lambda x: metric(x, task))
    return (patched - metric(model(task.corrupt), task)).numpy()


def with_nnsight(model, task: circuits.Task) -> np.ndarray:
    from nnsight import NNsight

    traced, config = NNsight(model), model.config
    width, effects = config.n_embd // config.n_head, np.zeros((config.n_layer, config.n_head))
    clean = []
    with traced.trace(task.clean):
        for block in traced.transformer.h:
            clean.append(block.attn.c_proj.input.save())
    base = metric(model(task.corrupt).logits, task)
    for layer, head in np.ndindex(effects.shape):
        columns = slice(head * width, (head + 1) * width)
        with traced.trace(task.corrupt):
            traced.transformer.h[layer].attn.c_proj.input[..., columns] = clean[layer][..., columns]
            logits = traced.output.logits.save()
        effects[layer, head] = metric(logits, task) - base
    return effects


@dataclass(frozen=True)
class Run:
    effects: np.ndarray
    seconds: float
    peak_gb: float
    flops: int


@torch.no_grad()
def _measure(workload: Workload, method: str, count_flops: bool) -> Run:
    import transformers

    transformers.logging.disable_progress_bar()
    if method == "nnsight":
        model = transformers.AutoModelForCausalLM.from_pretrained(workload.model)
    else:
        model = circuits.load(workload.model, device="cpu")
    task = workload.task(model.config.bos_token_id)
    sweep = {
        "TransformerLens": lambda: with_transformer_lens(model, task),
        "nnsight": lambda: with_nnsight(model, task),
        "circuits": lambda: circuits.patch_heads(model, task).effects,
        "circuits, top=24": lambda: circuits.patch_heads(model, task, top=24).effects,
    }[method]
    importlib.import_module("circuits.probe.patching")
    for _ in range(3):
        model(task.clean[:4])
    start = time.perf_counter()
    effects = sweep()
    seconds = time.perf_counter() - start
    peak_gb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e9 if sys.platform == "darwin" else 1e9 / 1024)
    with FlopCounterMode(display=False) as counter:
        if count_flops:
            sweep()
    return Run(effects, seconds, peak_gb, counter.get_total_flops())


def measure(workload: Workload, method: str, count_flops: bool = False) -> Run:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), silence) as pool:
        return pool.submit(_measure, workload, method, count_flops).result()


def silence() -> None:
    from functools import partialmethod

    from tqdm import tqdm

    tqdm.__init__ = partialmethod(tqdm.__init__, disable=True)


def matrix_product_peak() -> float:
    a, b, out = torch.randn(3, 2048, 2048)
    return 2 * 2048**3 / min(timeit.repeat(lambda: torch.mm(a, b, out=out), number=1, repeat=30))


def main(names: list[str]) -> int:
    peak, agreed = matrix_product_peak(), True
    print(f"{torch.get_num_threads()} threads; matrix-product peak {peak / 1e9:.0f} GFLOP/s")
    print(f"{'workload':<9}{'method':<18}{'seconds':>8}{'speed':>7}{'peak GB':>9}{'of peak':>9}{'difference':>12}")
    for name in names or WORKLOADS:
        workload, methods = WORKLOADS[name], ["TransformerLens", "circuits"]
        if name == "main":
            methods += ["circuits, top=24", *["nnsight"] * bool(importlib.util.find_spec("nnsight"))]
        runs = {}
        for method in methods:
            run = runs[method] = measure(workload, method, count_flops=method == "circuits")
            peer = runs["TransformerLens"]
            difference = np.nanmax(np.abs(run.effects - peer.effects))
            agreed &= bool(difference < TOLERANCE)
            share = f"{run.flops / run.seconds / peak:.0%}" if run.flops else ""
            print(
                f"{name:<9}{method:<18}{run.seconds:8.1f}{peer.seconds / run.seconds:6.1f}x{run.peak_gb:9.2f}"
                f"{share:>9}{difference:12.1e}"
            )
        if name == "main":
            exact, largest = runs["circuits"], np.argsort(-np.abs(peer.effects), axis=None)[:10]
            held = np.isfinite(runs["circuits, top=24"].effects.flat[largest]).sum()
            print(
                f"  top=24 holds {held} of the exact top 10{'' if 'nnsight' in runs else '; nnsight is not installed'}"
            )
            many = measure(Workload(pairs=40), "circuits")
            print(
                f"  ten times the examples: {many.seconds / exact.seconds:.1f} times the time, "
                f"{many.peak_gb / exact.peak_gb:.2f} times the peak memory"
            )
    print("All methods agree" if agreed else "The methods DISAGREE", f"at a tolerance of {TOLERANCE}.")
    return 0 if agreed else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
