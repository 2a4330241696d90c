"""What each low-level trick gains on a sweep over every head. One that gains under 10% everywhere should go."""

from contextlib import nullcontext

from sweep import prepare
from timing import alternating
from workloads import WORKLOADS

from circuits.probe.model.running import open_model

TRICKS = {"the allocator's settings": "reusing_memory", "the fused kernels": "fused"}
ROUNDS = 5


def prepare_without(workload, function_name: str):
    setattr(open_model, function_name, lambda *_: nullcontext())
    return prepare(workload, "circuits")


if __name__ == "__main__":
    for name in ("main", "smollm2"):
        methods = {trick: (prepare_without, WORKLOADS[name], function) for trick, function in TRICKS.items()}
        runs = alternating({"all": (prepare, WORKLOADS[name], "circuits"), **methods}, ROUNDS)
        print(f"{name}: {runs['all'].seconds:.1f} s")
        for trick in TRICKS:
            print(f"  without {trick} it takes {runs['all'].speed(runs[trick])} times as long")
