"""What `study_text` costs on GPT-2, in plain forward passes of the same windows; and ten times the text."""

import argparse
from pathlib import Path

import torch
import transformers
from timing import Runs, alternating

import circuits

TEXT, CONTEXT, WINDOWS, MORE_DRAWS = Path(argparse.__file__), 1024, 2, 4
TOKENS = WINDOWS * (CONTEXT - 1)


def studying(heads: tuple[str, ...], draws: int, tokens: int = TOKENS, context: int = CONTEXT):
    model, study = circuits.load("gpt2", device="cpu"), circuits.study_text
    study(model, TEXT, heads, max_tokens=30, draws=1)
    return lambda: study(model, TEXT, heads, context=context, max_tokens=tokens, draws=draws).kinds


def passing(bridged: bool):
    model = (
        circuits.load("gpt2", device="cpu") if bridged else transformers.AutoModelForCausalLM.from_pretrained("gpt2")
    )
    ids = transformers.AutoTokenizer.from_pretrained("gpt2")(TEXT.read_text(), verbose=False).input_ids
    windows = torch.nn.functional.pad(torch.tensor(ids[:TOKENS]).view(WINDOWS, 1, -1), (1, 0), value=50256)
    model(windows[0])
    return lambda: [model(window) is None for window in windows]


def between(more: Runs, fewer: Runs, count: float) -> Runs:
    return Runs(None, [(own - other) / count for own, other in zip(more.each, fewer.each, strict=True)], more.peak_gb)


def conditions(heads: tuple[str, ...]) -> None:
    methods = {"heads alone": (studying, heads, 0), "with random sets": (studying, heads, MORE_DRAWS)}
    runs = alternating(methods | {"transformers": (passing, False), "the bridge": (passing, True)}, 3)
    each = between(runs["with random sets"], runs["heads alone"], MORE_DRAWS)
    for name in ("transformers", "the bridge"):
        print(f"an ablated condition: {runs[name].speed(each)} passes of {name}, which take {runs[name].seconds:.1f} s")


def growth(heads: tuple[str, ...]) -> None:
    sizes = alternating({tokens: (studying, heads, 0, tokens, 256) for tokens in (2, 1020, 10_200)}, 1)
    fixed = sizes.pop(2)
    print(f"scoring the heads, whatever the text: {fixed.seconds:.1f} s")
    for tokens, run in sizes.items():
        print(f"{tokens:,} tokens: {run.seconds - fixed.seconds:.1f} s more, in {run.peak_gb:.2f} GB")


if __name__ == "__main__":
    found = circuits.confirm("gpt2").induction_heads
    conditions(found)
    growth(found)
