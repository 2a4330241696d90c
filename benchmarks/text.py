"""What `study_text` costs on GPT-2, in plain forward passes of the same windows; and ten times the text."""

import argparse
from pathlib import Path

import torch
import transformers
from timing import Runs, alternating

import circuits

TEXT, CONTEXT, WINDOWS, MORE_DRAWS = Path(argparse.__file__), 1024, 2, 4
TOKENS = WINDOWS * (CONTEXT - 1)


def studying(heads: tuple[str, ...], draws: int, tokens: int = TOKENS):
    model, study = circuits.load("gpt2", device="cpu"), circuits.study_text
    study(model, TEXT, heads, max_tokens=300, draws=1)
    return lambda: study(model, TEXT, heads, context=CONTEXT, max_tokens=tokens, draws=draws).kinds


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


if __name__ == "__main__":
    heads = circuits.confirm("gpt2").induction_heads
    methods = {"heads alone": (studying, heads, 0), "with random sets": (studying, heads, MORE_DRAWS)}
    runs = alternating(methods | {"transformers": (passing, False), "the bridge": (passing, True)}, 3)
    each = between(runs["with random sets"], runs["heads alone"], MORE_DRAWS)
    for name in ("transformers", "the bridge"):
        print(f"an ablated condition: {runs[name].speed(each)} passes of {name}, which take {runs[name].seconds:.1f} s")

    sizes = alternating({times: (studying, heads, 0, int(times * TOKENS)) for times in (0.01, 1, 10)}, 1)
    fixed = sizes.pop(0.01)
    print(f"choosing the controls, whatever the text: {fixed.seconds:.1f} s")
    for times, run in sizes.items():
        print(f"{times * TOKENS:,} tokens: {run.seconds - fixed.seconds:.1f} s more, in {run.peak_gb:.2f} GB")
