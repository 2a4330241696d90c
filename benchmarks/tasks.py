"""The tasks on which circuits are found."""

import random

import numpy as np
import torch

import circuits

NAMES = (
    "Mary John Tom Anna James Sarah Paul Kate David Laura Mark Alice Peter Emily Jack Lisa Scott Amy Ryan Rachel "
    "Kevin Susan Brian Helen Adam Julia Eric Karen Sam Linda"
)
PLACES = ("store", "park", "school", "office", "station", "garden", "restaurant", "hospital")
THINGS = ("drink", "book", "ring", "snack", "ball", "computer", "necklace", "basket")
EVENTS = ("war", "reign", "dynasty", "voyage", "treaty", "famine", "marriage", "conflict", "journey", "plague")
TEMPLATES = (
    "When {} and {} went to the {place}, {} gave a {thing} to",
    "Then, {} and {} had a long day at the {place}. {} gave a {thing} to",
    "After {} and {} got a {thing} at the {place}, {} decided to give it to",
)
IOI_CLEAN = (
    "When {IO} and {S1} went to the {place}, {S2} gave a {thing} to",
    "When {S1} and {IO} went to the {place}, {S2} gave a {thing} to",
)
IOI_CORRUPT = "When {A} and {B} went to the {place}, {C} gave a {thing} to"


def ioi(model, count: int = 96, seed: int = 0) -> circuits.Task:
    """Three templates. In the corrupt prompt, a third name stands in place of the repeated one."""
    rng, rows = random.Random(seed), []
    for index in range(count):
        taker, giver, third = rng.sample(NAMES.split(), 3)
        pair, words = (taker, giver)[:: (-1) ** index], {"place": rng.choice(PLACES), "thing": rng.choice(THINGS)}
        clean, corrupt = (TEMPLATES[index % 3].format(*pair, name, **words) for name in (giver, third))
        rows.append({"clean": clean, "corrupt": corrupt, "answer": taker, "wrong_answer": giver})
    return circuits.Task.from_prompts(model, rows)


def ioi_by_template(model, count: int = 96, seed: int = 0) -> circuits.Task:
    """Both orders of the first two names. In the corrupt prompt, all three names are replaced."""
    return circuits.Task.from_template(model, _ioi_rows(count, seed), IOI_CLEAN, "{IO}", IOI_CORRUPT, "{S1}")


def ioi_as_pairs(model, count: int = 96, seed: int = 0) -> circuits.Task:
    """The same prompts, with no names for their spans."""
    pairs = []
    for index, row in enumerate(_ioi_rows(count, seed)):
        prompts = {"clean": IOI_CLEAN[index % 2].format(**row), "corrupt": IOI_CORRUPT.format(**row)}
        pairs.append(prompts | {"answer": row["IO"], "wrong_answer": row["S1"]})
    return circuits.Task.from_prompts(model, pairs)


def _ioi_rows(count: int, seed: int) -> list[dict[str, str]]:
    rng, rows = random.Random(seed), []
    for _ in range(count):
        names = dict(zip(("IO", "S1", "A", "B", "C"), rng.sample(NAMES.split(), 5), strict=True))
        rows.append(names | {"S2": names["S1"], "place": rng.choice(PLACES), "thing": rng.choice(THINGS)})
    return rows


def repeats(model, count: int = 32, seed: int = 0) -> circuits.Task:
    """BOS and 12 random tokens twice. In the corrupt prompt, the first copy is replaced."""
    segment, other = torch.from_numpy(np.random.default_rng(seed).integers(1000, 20000, (2, count, 12)))
    start = torch.full((count, 1), model.tokenizer.bos_token_id)
    clean, corrupt = (torch.cat([start, first, segment], 1) for first in (segment, other))
    return circuits.Task(clean, corrupt, torch.arange(13, 24), segment[:, 1:])


def greater_than(model, count: int = 96, seed: int = 0) -> circuits.Task:
    """A span of years (Hanna et al. 2023). Later ends are right, and earlier ones wrong. Corrupt, it starts in 01."""
    rng, rows = random.Random(seed), []
    while len(rows) < count:
        event, century, year = rng.choice(EVENTS), rng.randint(11, 17), rng.randint(10, 89)
        clean, corrupt = (
            f"The {event} lasted from the year {century}{yy:02} to the year {century}" for yy in (year, 1)
        )
        if all(model.tokenizer.tokenize(f" {century}{yy:02}")[1:] == [f"{yy:02}"] for yy in (year, 1)):
            later, earlier = ([f"{yy:02}" for yy in years] for years in (range(year + 1, 100), range(year + 1)))
            rows.append({"clean": clean, "corrupt": corrupt, "answer": later, "wrong_answer": earlier})
    return circuits.Task.from_prompts(model, rows, verbatim=True)


def own_predictions(model, count: int = 96, length: int = 17) -> circuits.Task:
    """For a transformers model with random weights: its top token, against that with the later tokens replaced."""
    clean, corrupt = torch.randint(3, model.config.vocab_size, (2, count, length), generator=torch.manual_seed(0))
    corrupt[:, :10] = clean[:, :10]
    with torch.no_grad():
        top = [model(tokens.to(model.device), logits_to_keep=1).logits.argmax(-1).cpu() for tokens in (clean, corrupt)]
    return circuits.Task(clean, corrupt, [-1], *top)
