"""One example of a task as the model sees it, so that a reader can check what a circuit explains."""

from typing import Any

from jaxtyping import Float, Int
from torch import Tensor

from circuits.probe.engine.driver import Driver
from circuits.probe.model.anatomy.vocabulary import Vocabulary
from circuits.probe.model.bridge.adapter import Adapter
from circuits.probe.model.running.readout import LogitRequest
from circuits.probe.tasks.task import Task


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
