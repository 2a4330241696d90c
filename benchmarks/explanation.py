"""`explain` on real models: whether it gives the published mechanisms, and what it costs. Name parts to run only those.

    ioi        GPT-2 with all three names replaced, against Wang et al. 2022, from a template and from plain pairs
    repeats    GPT-2 and Pythia-70m on repeated tokens, against `confirm`

The circuit is found first, and is not timed. Times are in plain forward passes of the task's clean prompts through
transformers' own model. No setting was chosen on the prompts of this seed.
"""

import sys
from functools import cache

import tasks
import transformers
from timing import alternating

import circuits

SEED = 12
MOST_PASSES, MOST_GB, PASSES = 40, 3, 3
MOST_GROUPS, LARGEST_REMAINDER, PLACED_SHARE = 12, 0.2, 0.9
# For each class of Wang et al.: where it reads, where it writes, its sign, and its heads. A group must hold those of
# them that are in the circuit, and of the duplicate-token heads one or more.
PUBLISHED = {
    "previous token": (["S1"], "S1+1", 1, "L4H11 L2H2"),
    "duplicate token": (["S1", "S2"], "S2", 1, "L0H1 L0H10 L3H0"),
    "induction": (["S1+1"], "S2", 1, "L5H5 L6H9"),
    "S-inhibition": (["S2"], "END", 1, "L8H6 L8H10 L7H9"),
    "name movers": (["IO"], "END", 1, "L9H9 L9H6 L10H0 L10H10 L10H6"),
    "negative name movers": (["IO"], "END", -1, "L10H7 L11H10"),
}
PLAIN_NAMES = {"IO": "answer", "S1": "wrong_answer", "S1+1": "wrong_answer+1", "S2": "wrong_answer2", "END": "END"}


@cache
def load(model: str):
    return circuits.load(model, device="cpu")


def make_task(model: str, name: str):
    return getattr(tasks, name)(load(model), seed=SEED)


def passing(model: str, name: str):
    tokens, plain = make_task(model, name).clean, transformers.AutoModelForCausalLM.from_pretrained(model).float()
    plain(tokens)
    return lambda: [plain(tokens) is None for _ in range(PASSES)]


def discovering(model: str, name: str, size: int):
    return lambda: circuits.discover(load(model), make_task(model, name), size).edges


def explaining(model: str, name: str, edges: tuple):
    task = make_task(model, name)
    return lambda: circuits.explain(load(model), task, edges)


def once(*method):
    return alternating({"": method}, rounds=1)[""]


def timed_explanation(model: str, name: str, edges: tuple):
    """Return the explanation, and whether it kept to the bounds on time and memory."""
    before = once(passing, model, name)
    run = once(explaining, model, name, edges)
    one_pass = (before.seconds + once(passing, model, name).seconds) / 2 / PASSES
    passes = run.seconds / one_pass
    print(f"\n{name} on {model}: {run.seconds:.0f} s, {passes:.0f} passes of {one_pass:.2f} s, {run.peak_gb:.2f} GB")
    print(run.result)
    print("In no group:", *(row["node"] for row in run.result.nodes if row["group"] is None), flush=True)
    return run.result, passes <= MOST_PASSES and run.peak_gb <= MOST_GB


def has_link(explanation, sender: str | None, receiver: str | None, into: str) -> bool:
    ends = (sender, receiver, into)
    return any(
        (row["sender"], row["receiver"], row["into"]) == ends and row["effect_low"] > 0 for row in explanation.links
    )


def published_groups(explanation, span_names: dict[str, str]) -> dict[str, str | None]:
    """Return the group of each published class, or None where no group fits."""
    in_circuit = {row["node"] for row in explanation.nodes}
    found = {}
    for name, (reads, writes, sign, heads) in PUBLISHED.items():
        expected = set(heads.split()) & in_circuit
        enough = 1 if name == "duplicate token" else max(1, len(expected))
        fitting = [
            group["group"]
            for group in explanation.groups
            if group["reads"] in [span_names[span] for span in reads]
            and (group["writes"], group["sign"]) == (span_names[writes], sign)
            and len(expected & set(group["nodes"])) >= enough
        ]
        found[name] = fitting[0] if fitting else None
    return found


def ioi_marks(explanation, span_names: dict[str, str]) -> dict[str, bool]:
    groups = published_groups(explanation, span_names)
    of_circuit = explanation.conditions["circuit"]["faithfulness"]
    return {name: group is not None for name, group in groups.items()} | {
        "S-inhibition feeds the movers' queries": has_link(
            explanation, groups["S-inhibition"], groups["name movers"], "q"
        ),
        "previous token feeds induction's keys": has_link(
            explanation, groups["previous token"], groups["induction"], "k"
        ),
        "few groups": sum(group["kind"] == "heads" for group in explanation.groups) <= MOST_GROUPS,
        "a small remainder": abs(explanation.remainder) < LARGEST_REMAINDER,
        "the placed circuit holds": explanation.faithfulness >= PLACED_SHARE * of_circuit,
    }


def ioi() -> dict[str, bool]:
    edges = once(discovering, "gpt2", "ioi_by_template", 500).result
    explanation, is_cheap = timed_explanation("gpt2", "ioi_by_template", edges)
    from_pairs = once(explaining, "gpt2", "ioi_as_pairs", edges).result
    marks = ioi_marks(explanation, {span: span for span in PLAIN_NAMES}) | {"cost": is_cheap}
    same_nodes = [group["nodes"] for group in from_pairs.groups] == [group["nodes"] for group in explanation.groups]
    print(f"Plain pairs give {'the same' if same_nodes else 'other'} groups.")
    return marks | {f"{name}, from plain pairs": met for name, met in ioi_marks(from_pairs, PLAIN_NAMES).items()}


def repeats() -> dict[str, bool]:
    marks = {}
    for model, size in (("gpt2", 1000), ("EleutherAI/pythia-70m", 300)):
        explanation, is_cheap = timed_explanation(model, "repeats", once(discovering, model, "repeats", size).result)
        verdict = circuits.confirm(load(model), search=False)

        def group_of(head: str, writes: str, groups=explanation.groups):
            return next((group for group in groups if head in group["nodes"] and group["writes"] == writes), {})

        feeder = group_of(verdict.previous_token_heads[0], "answer")
        induction = [group_of(head, "END") for head in verdict.induction_heads[:3]]
        marks |= {
            f"{model}: previous token": feeder.get("reads") == "changed",
            f"{model}: induction": all((group.get("reads"), group.get("sign")) == ("answer", 1) for group in induction),
            f"{model}: K-composition": has_link(explanation, feeder.get("group"), induction[0].get("group"), "k"),
        }
        if model == "gpt2":
            marks["cost on repeats"] = is_cheap
    return marks


def main(names: list[str]) -> int:
    parts = {"ioi": ioi, "repeats": repeats}
    marks = {mark: met for name in names or parts for mark, met in parts[name]().items()}
    missed = [mark for mark, met in marks.items() if not met]
    print(f"MISSED: {'; '.join(missed)}." if missed else f"All {len(marks)} targets are met.")
    return 1 if missed else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
