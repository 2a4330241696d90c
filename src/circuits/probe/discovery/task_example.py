"""One example of a task as the model sees it, so that a reader can check what a circuit explains."""

from typing import Any

from jaxtyping import Float, Int
from torch import Tensor

from circuits.probe.engine.driver import Driver
from circuits.probe.model.anatomy.vocabulary import Vocabulary
from circuits.probe.model.bridge.adapter import Adapter
from circuits.probe.model.running.readout import LogitRequest
from circuits.probe.tasks.task import Task

_SHOWN_TOKENS = 40  # In a line of text. A longer list loses its middle.
_SHOWN_ANSWERS = 6


def first_example(adapter: Adapter, task: Task) -> dict[str, Any]:
    """The task's first example as tokens, with the model's top tokens at the positions that are read.

    `answer` and `wrong_answer` have an entry for each of those positions. If answers are sets or have several tokens,
    they have the text of each answer instead. `wrong_answer` is empty if the task has none.
    """
    texts = Vocabulary(adapter).token_texts
    length = int(task.lengths[0])
    driver = Driver(adapter)
    example = task.subset([0], int(driver.lengths_to_run(task)[0]), adapter.device)

    def prediction(tokens: Int[Tensor, "1 pos"]) -> Float[Tensor, "n vocab"]:
        readout = driver.run(tokens, logits=LogitRequest(example.positions)).logits
        assert readout is not None
        return readout.logits[0].softmax(-1)

    probabilities, top_tokens = prediction(example.clean).max(-1)

    def each(ids: Int[Tensor, "n"]) -> list[str]:
        return [texts([token])[0] for token in ids.tolist()]

    if task.full_answers:
        right, wrong = (["".join(texts(answer)) for answer in answers] for answers in task.full_answers[0])
    else:
        right, wrong = each(task.answers[0]), [] if task.wrong_answers is None else each(task.wrong_answers[0])
    return {
        "row": task.rows[0],
        "clean": list(texts(task.clean[0, :length].tolist())),
        "corrupt": list(texts(task.corrupt[0, :length].tolist())),
        "positions": task.positions_by_example[0].tolist(),
        "answer": right,
        "wrong_answer": wrong,
        "predicted": each(top_tokens),
        "probability": probabilities.tolist(),
        "predicted_on_corrupt": each(prediction(example.corrupt).argmax(-1)),
    }


def example_lines(example: dict[str, Any], metric: str) -> list[str]:
    """The example as lines of text, with a bar between tokens."""
    scored = f"{metric} of {_quoted(example['answer'])}"
    if example["wrong_answer"] and metric in ("logit_diff", "prob_diff"):
        scored += f" against {_quoted(example['wrong_answer'])}"
    if metric == "kl":
        scored = "the KL from the clean prompt's prediction"
    positions = example["positions"]
    if positions != [len(example["clean"]) - 1]:
        scored += f", read at position{'s' * (len(positions) > 1)} {_shortened(list(map(str, positions)), 6, ' ')}"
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
