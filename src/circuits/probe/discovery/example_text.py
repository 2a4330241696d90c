"""The example of a task in a result of `discover`, as lines of text for a terminal."""

from typing import Any

_SHOWN_TOKENS = 40  # In a line of text. A longer list loses its middle.
_SHOWN_ANSWERS = 6


def example_lines(example: dict[str, Any], metric: str) -> list[str]:
    """The example as lines of text, with a bar between tokens."""
    scored = f"{metric} of {_quoted(example['answer'])}"
    if example["wrong_answer"] and metric in ("logit_diff", "prob_diff"):
        scored += f" against {_quoted(example['wrong_answer'])}"
    if metric == "kl":
        scored = "the KL from the clean prompt's prediction"
    positions = example["positions"]
    if positions != [len(example["clean"]) - 1]:
        noun = "position" if len(positions) == 1 else "positions"
        scored += f", read at {noun} {_shortened(list(map(str, positions)), _SHOWN_ANSWERS, ' ')}"
    predicted = _quoted(example["predicted"])
    if len(positions) == 1:
        predicted += f" ({example['probability'][0]:.0%})"
    return [
        f"clean      {_tokens(example['clean'])}",
        f"corrupt    {_tokens(example['corrupt'])}",
        f"predicted  {predicted}; on the corrupt prompt {_quoted(example['predicted_on_corrupt'])}",
        f"scored     {scored}",
    ]


def _tokens(tokens: list[str]) -> str:
    return _shortened([repr(token)[1:-1] for token in tokens], _SHOWN_TOKENS, "|")


def _quoted(tokens: list[str]) -> str:
    return _shortened(list(map(repr, tokens)), _SHOWN_ANSWERS, " ")


def _shortened(words: list[str], most: int, separator: str) -> str:
    if len(words) > most:
        words = [*words[: most // 2], "…", *words[-(most // 2) :]]
    return separator.join(words)
