"""What `confirm` costs on GPT-2, in plain forward passes of 16 x 49 tokens."""

import torch
import transformers
from timing import Runs, alternating

import circuits

PASSES = 4


def confirming():
    model, confirm = circuits.load("gpt2", device="cpu"), circuits.confirm
    return lambda: confirm(model).verdict


def passing(bridged: bool):
    model = (
        circuits.load("gpt2", device="cpu") if bridged else transformers.AutoModelForCausalLM.from_pretrained("gpt2")
    )
    tokens = torch.randint(1000, 20000, (16, 49), generator=torch.Generator().manual_seed(0))
    model(tokens)
    return lambda: [model(tokens) is None for _ in range(PASSES)]


if __name__ == "__main__":
    runs = alternating({"the bridge": (passing, True), "confirm": (confirming,), "transformers": (passing, False)}, 3)
    ours = runs.pop("confirm")
    print(f"confirm: {ours.result} in {ours.seconds:.1f} s and {ours.peak_gb:.2f} GB")
    for name, run in runs.items():
        one = Runs(None, [seconds / PASSES for seconds in run.each], run.peak_gb)
        print(f"  {one.speed(ours)} passes of {name}, which take {one.seconds:.2f} s")
