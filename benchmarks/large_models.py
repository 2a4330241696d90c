"""`discover` and `explain` on random-weight Llamas of 1 and 8 billion weights, in bfloat16 on a GPU: time and memory.

Name sizes to run only those. `thin` has the graph of `8B` and a width of 64, and also runs on a CPU.
"""

import sys
import time

import tasks
import torch
import transformers

import circuits

SIZES = {
    "1B": dict(num_hidden_layers=16, hidden_size=2048, intermediate_size=8192, tie_word_embeddings=True),
    "8B": dict(num_hidden_layers=32, hidden_size=4096, intermediate_size=14336),
    "thin": dict(num_hidden_layers=32, hidden_size=64, intermediate_size=128, vocab_size=1000, initializer_range=0.2),
}
SHARED = dict(num_attention_heads=32, num_key_value_heads=8, vocab_size=128_256)
MOST_SECONDS, MOST_GB = 300, 60  # For `discover` on 8B.


def measure(name: str, device: str) -> tuple[float, float]:
    torch.manual_seed(0)
    with torch.device(device):
        config = transformers.LlamaConfig(**(SHARED | SIZES[name]))
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    task = tasks.own_predictions(model)
    model = circuits.load(model, dtype="bfloat16")  # Given as it is, it would be studied in float32.
    circuit, seconds, peak_gb = timed(f"{name}, discover", device, lambda: circuits.discover(model, task, edges=1000))
    timed(f"{name}, explain", device, lambda: circuits.explain(model, task, circuit))
    return seconds, peak_gb


def timed(title: str, device: str, analysis):
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
    start = time.perf_counter()
    result = analysis()
    seconds = time.perf_counter() - start
    peak_gb = torch.cuda.max_memory_allocated() / 1e9 if device == "cuda" else float("nan")
    memory = f" and {peak_gb:.1f} GB, weights included" if device == "cuda" else ""
    print(f"{title}: {seconds:.0f} s{memory}. {result.summary}", flush=True)
    return result, seconds, peak_gb


def main(names: list[str]) -> int:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cpu" and names != ["thin"]:
        print("This benchmark needs a CUDA device, and there is none.")
        return 0
    costs = {name: measure(name, device) for name in names or ("1B", "8B")}
    seconds, peak_gb = costs.get("8B", (0, 0))
    return 0 if seconds <= MOST_SECONDS and peak_gb <= MOST_GB else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
