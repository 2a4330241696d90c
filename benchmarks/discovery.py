"""`discover` on GPT-2 beside one-shot EAP-IG, judged on fresh prompts. Name a task to run only that.

Times are in plain forward passes of the task's clean prompts through transformers' own model.
"""

import sys
from functools import cache

import eap_ig
import tasks
import transformers
from timing import alternating

import circuits

EDGES = {"ioi": 500, "repeats": 1000}
MOST_KL = {"ioi": 0.07, "repeats": 1.9}
PASSES, FRESH = 3, 100  # The second is the seed of the prompts that judge.


@cache
def gpt2():
    return circuits.load("gpt2", device="cpu")


def passing(name: str):
    tokens, model = getattr(tasks, name)(gpt2()).clean, transformers.AutoModelForCausalLM.from_pretrained("gpt2")
    model(tokens)
    return lambda: [model(tokens) is None for _ in range(PASSES)]


def discovering(name: str, seed: int):
    task = getattr(tasks, name)(gpt2())
    return lambda: circuits.discover(gpt2(), task, EDGES[name], seed).edges


def scoring(name: str):
    """On the KL for IOI, where that is its better score."""
    task = getattr(tasks, name)(gpt2())
    return lambda: eap_ig.circuit(gpt2(), task, EDGES[name], on_kl=name == "ioi")


def judging(name: str, found: tuple):
    task = getattr(tasks, name)(gpt2(), seed=FRESH)
    return lambda: [circuits.faithfulness(gpt2(), task, edges) for edges in found]


def once(*method):
    return alternating({"": method}, rounds=1)[""]


def overlap(first: set, second: set) -> str:
    return f"{len(first & second) / len(first | second):.0%}"


def main(names: list[str]) -> int:
    met = True
    print(f"{'task':<9}{'method':<18}{'edges':>6}{'faithfulness':>22}{'KL':>25}{'seconds':>9}{'passes':>8}{'GB':>6}")
    for name in names or EDGES:
        before = once(passing, name)
        runs = {f"discover, seed {seed}": once(discovering, name, seed) for seed in (0, 1)}
        runs["EAP-IG"] = once(scoring, name)
        one_pass = (before.seconds + once(passing, name).seconds) / 2 / PASSES
        judged = once(judging, name, tuple(tuple(run.result) for run in runs.values())).result
        for (method, run), found in zip(runs.items(), judged, strict=True):
            row, passes = found.conditions["circuit"], run.seconds / one_pass
            cells = [
                f"{row[key]:.{digits}f} ({row[f'{key}_low']:.{digits}f} to {row[f'{key}_high']:.{digits}f})"
                for key, digits in (("faithfulness", 2), ("kl", 3))
            ]
            print(
                f"{name:<9}{method:<18}{found.size:6}{cells[0]:>22}{cells[1]:>25}{run.seconds:9.0f}{passes:8.0f}{run.peak_gb:6.2f}"
            )
            if method != "EAP-IG":
                met &= (
                    abs(found.faithfulness - 1) < 0.1 and found.kl < MOST_KL[name] and passes < 100 and run.peak_gb < 3
                )
        first, second = (run.result for run in list(runs.values())[:2])
        nodes = ({node for edge in edges for node in edge[:2]} for edges in (first, second))
        print(
            f"  a pass takes {one_pass:.2f} s; the empty circuit's KL is {judged[0].empty_kl:.2f}. The seeds share "
            f"{overlap(set(first), set(second))} of their edges and {overlap(*nodes)} of their nodes.",
            flush=True,
        )
    print("All targets are met." if met else "A target is MISSED.")
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
