"""One row of a task's file, once it is tokenised."""

from dataclasses import dataclass

from circuits.probe.tasks.answers import Answers


@dataclass(frozen=True)
class Example:
    """A tokenised pair of prompts, with its answers in both possible forms.

    Attributes:
        number: Its row in the file.
        clean: The clean prompt's token ids, with BOS if the model takes one.
        corrupt: The corrupt prompt's, equally many.
        named_spans: The positions in `clean` of each name that the user gave, such as {"S2": (10,)}.
        ambiguous_ending: How the prompt ends, such as "a digit", if the two forms of the answers differ. Else None.
        as_new_word: The answers if they start a new word after that ending.
        as_continuation: The answers if they continue the prompt without a space.
    """

    number: int
    clean: list[int]
    corrupt: list[int]
    named_spans: dict[str, tuple[int, ...]]
    ambiguous_ending: str | None
    as_new_word: Answers
    as_continuation: Answers

    def answers(self, *, new_word: bool) -> Answers:
        return self.as_new_word if new_word else self.as_continuation
