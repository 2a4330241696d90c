"""What the faster kernels for GELU and the norms gain on a sweep over every head. Under 10% they should go."""

from contextlib import nullcontext

from sweep import prepare
from timing import alternating
from workloads import WORKLOADS

from circuits.probe.model.running import open_model

ROUNDS = 5


def prepare_without_kernels(workload):
    open_model.fused = lambda _modules: nullcontext()
    return prepare(workload, "circuits")


if __name__ == "__main__":
    workload = WORKLOADS["main"]
    methods = {"with": (prepare, workload, "circuits"), "without": (prepare_without_kernels, workload)}
    runs = alternating(methods, ROUNDS)
    print(f"Without the kernels, GPT-2's sweep takes {runs['with'].speed(runs['without'])} times as long.")
