"""The sweeps that are timed, and how the peers run them."""

from dataclasses import dataclass

import numpy as np
import torch

import circuits


@dataclass(frozen=True)
class Workload:
    """Pairs of 33 tokens: BOS, and 16 random tokens twice."""

    model: str = "gpt2"
    pairs: int = 4
    seed: int = 0
    logit_diff: bool = True
    late: bool = False  # The prompts differ in the fourth token from the end, and not in the first half.
    rounds: int = 3

    def task(self, bos: int) -> circuits.Task:
        drawn = np.random.default_rng(self.seed).integers(1000, 20000, (self.pairs, 2, 16))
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
    "late": Workload(late=True, rounds=1),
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
