"""What `discover` would cost a GPU in waiting: the number of torch operations, and of times that the host waits.

The model is a Llama with the 32 layers of 32 heads, and so the 1.6 million edges, of one with 8 billion weights. Its
width is 64, so that a CPU can run it. It stands on the tests' stand-in for a GPU, which does the counting.
"""

import sys
from pathlib import Path

import tasks
import torch
import transformers

import circuits

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
from second_device import CARD, SecondDevice

MOST_PASSES, MOST_WAITS = 600, 1000
THIN = dict(hidden_size=64, intermediate_size=128, vocab_size=1000, num_key_value_heads=8, initializer_range=0.2)


def main() -> int:
    torch.manual_seed(0)
    config = transformers.LlamaConfig(num_hidden_layers=32, num_attention_heads=32, **THIN)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    task = tasks.own_predictions(model)
    with SecondDevice() as device, torch.no_grad():
        model.to(CARD)
        tokens, bridge = task.clean.to(CARD), circuits.load(model)
        device.operations = 0
        model(tokens, use_cache=False)
        one_pass = device.operations
        device.operations = device.waits = 0
        circuit = circuits.discover(bridge, task, edges=1000)
    passes = device.operations / one_pass
    print(circuit.summary)
    print(f"A plain pass is {one_pass:,} operations. The search took {passes:.0f} times as many.")
    print(f"The host waited {device.waits:,} times.")
    met = passes <= MOST_PASSES and device.waits <= MOST_WAITS
    print("All targets are met." if met else "A target is MISSED.")
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
