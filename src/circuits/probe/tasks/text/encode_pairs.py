"""From pairs of prompts in words to token ids."""

import re
import warnings
from collections import defaultdict
from dataclasses import dataclass
from functools import cache

import jinja2

from circuits.errors import CircuitsError, CircuitsWarning, one_line, require
from circuits.probe.model.anatomy.vocabulary import Vocabulary
from circuits.probe.tasks.answers import Answers, Tokens
from circuits.probe.tasks.files import prompt_pairs
from circuits.probe.tasks.files.prompt_pairs import BadRow
from circuits.probe.tasks.text import leading_space

_AROUND = " \t\xa0\u200b\ufeff"  # Spaces, and the invisible ones that pasting leaves.
_CONTEXT = 40  # Characters at a prompt's end that are tokenised together with an answer.


@dataclass(frozen=True)
class Example:
    """`readings` holds the answers as a new word (True) and as a continuation; they differ after an open `ending`."""

    number: int
    clean: list[int]
    corrupt: list[int]
    names: dict[str, int]
    ending: str | None
    readings: dict[bool, Answers]


def encode(
    vocabulary: Vocabulary, table: prompt_pairs.Table, verbatim: bool, skip_bad: bool
) -> tuple[list[tuple[Example, Answers]], list[str]]:
    """The usable rows, each with its answers, and notes on what was decided."""
    _require_own_ids(vocabulary, table.rows)
    encoder, bad, examples = _Encoder(vocabulary, verbatim), dict(table.bad), []
    for row in table.rows:
        try:
            examples.append(encoder.example(row))
        except BadRow as error:
            bad[row.number] = error.with_traceback(None)
    skipped = prompt_pairs.settle(bad, len(table.rows) + len(table.bad), skip_bad)

    endings = defaultdict(list)
    for example in (example for example in examples if example.ending):
        endings[example.ending].append(example)
    spaced, notes = {}, []
    for ending, alike in endings.items():
        spaced[ending], note = _likelier(vocabulary, alike)
        notes.append(f"after {ending} ({len(alike):,} of {len(examples):,} rows), {note}")
        warnings.warn(notes[-1], CircuitsWarning, stacklevel=3)
    chosen = [(example, example.readings[spaced.get(example.ending, True)]) for example in examples]
    return chosen, [*table.notes, *skipped, *notes]


def _require_own_ids(vocabulary: Vocabulary, rows: list[prompt_pairs.Row]) -> None:
    """Refuses a file with an id past the vocabulary. Its other ids exist here too, but stand for other words."""
    size = vocabulary.adapter.d_vocab
    for row in rows:
        for answer in (*row.right, *row.wrong):
            require(
                not isinstance(answer, int) or answer < size,
                f"row {row.number}: the id {answer} is outside the vocabulary, 0 to {size - 1}, so this file's ids are "
                "another tokenizer's: give its answers as text",
            )


def _likelier(vocabulary: Vocabulary, alike: list[Example]) -> tuple[bool, str]:
    some, unknown = alike[:: -(-len(alike) // leading_space.MOST_ROWS)], vocabulary.tokenizer.unk_token_id
    prompts, score, lost = [example.clean for example in some], {}, {}
    for spaced in (True, False):
        readings = [example.readings[spaced] for example in some]
        score[spaced] = leading_space.likelihood(vocabulary.adapter, prompts, readings)
        lost[spaced] = sum(unknown in tokens for reading in readings for tokens in reading.right)
    best = max(score, key=lambda spaced: (-lost[spaced], score[spaced]))
    how = "starts a new word" if best else "continues the prompt"
    why = (
        "the other reading has unknown tokens"
        if lost[best] < lost[not best]
        else f"log-probability {score[best]:.2f} against {score[not best]:.2f}"
    )
    example = "".join(vocabulary.token_texts(some[0].readings[best].right[0][:8]))
    return best, f"an answer {how}, as {example!r} ({why}). A typed space, or verbatim, decides it for you"


class _Encoder:
    def __init__(self, vocabulary: Vocabulary, verbatim: bool) -> None:
        vocabulary.tokenize("")  # Refuses a model without a tokenizer once, and not in every row.
        self.vocabulary, self.verbatim = vocabulary, verbatim
        self.following = cache(vocabulary.tokenize_after)

    def example(self, row: prompt_pairs.Row) -> Example:
        try:
            text, clean, corrupt = self._prompts(row)
            chat, ending = not isinstance(row.clean, str), None if self.verbatim else leading_space.open_ending(text)
            # A space after one prompt alone is a stray one.
            typed_space = all(isinstance(prompt, str) and prompt.endswith(" ") for prompt in (row.clean, row.corrupt))
            readings = {
                spaced: Answers(
                    *(
                        self._answers(side, text, typed_space or (spaced if ending else None))
                        for side in (row.right, row.wrong)
                    )
                )
                for spaced in (True, False)
            }
        except BadRow:
            raise
        except CircuitsError as error:
            raise BadRow(str(error)) from error
        context = self.vocabulary.adapter.n_ctx
        longest = len(clean) - 1 + max(len(tokens) for one in readings.values() for side in one for tokens in side)
        if longest > context:
            raise BadRow(
                f"the prompts have {longest:,} tokens, and the model's context is {context:,}",
                "too long for the context",
            )
        if set(readings[True].right) == set(readings[True].wrong):
            raise BadRow("answer and wrong_answer are the same")
        opening = self.vocabulary.has_bos and not chat
        names = {name: place + opening if place >= 0 else place + len(clean) for name, place in row.names.items()}
        return Example(
            row.number, clean, corrupt, names, ending if readings[True] != readings[False] else None, readings
        )

    def _prompts(self, row: prompt_pairs.Row) -> tuple[str, list[int], list[int]]:
        """The clean text, and both prompts' tokens. Spaces at the end go; at the start, they stay if that aligns."""
        if isinstance(row.clean, str) and isinstance(row.corrupt, str):
            typed = row.clean, row.corrupt
            options = [typed]
            if not self.verbatim:
                options = [
                    (row.clean.rstrip(_AROUND), row.corrupt.rstrip(_AROUND)),
                    (row.clean.strip(_AROUND), row.corrupt.strip(_AROUND)),
                ]
                if not all(text.startswith(" ") for text in typed):  # On one side, a space is a separator's.
                    options.reverse()
                if hidden := re.search("[\xa0\u200b\ufeff\x00\x1b]", "".join(options[0])):
                    message = f"a prompt holds the invisible character {hidden[0]!r}, which changes its tokens"
                    warnings.warn(message, CircuitsWarning, stacklevel=6)
            encode = self.vocabulary.encode
        else:
            options, encode = [(self._chat(row.clean), self._chat(row.corrupt))], self.vocabulary.tokenize
        sizes = []
        for texts in dict.fromkeys(options):
            clean, corrupt = map(encode, texts)
            if not (all(texts) and clean and corrupt):
                raise BadRow(f"{'corrupt' if texts[0] and clean else 'clean'} is empty")
            if len(clean) == len(corrupt):
                return texts[0], clean, corrupt
            sizes.append(f"clean has {len(clean)} tokens and corrupt {len(corrupt)}")
        raise BadRow(sizes[0] + " (BOS included)" * self.vocabulary.has_bos, "clean and corrupt differ in length")

    def _chat(self, messages: prompt_pairs.Prompt) -> str:
        """The answer opens the assistant's turn, or continues it if that is the last message."""
        tokenizer = self.vocabulary.tokenizer
        require(not isinstance(messages, str), "one prompt is text, and the other chat messages")
        require(tokenizer.chat_template, f"{self.vocabulary.adapter.name} has no chat template")
        begun = messages[-1]["role"] == "assistant"  # type: ignore[index]
        try:
            return tokenizer.apply_chat_template(
                messages, tokenize=False, add_generation_prompt=not begun, continue_final_message=begun
            )
        except (jinja2.TemplateError, ValueError, TypeError, LookupError) as error:
            raise BadRow(f"the chat template refuses these messages: {one_line(error)}") from error

    def _answers(self, given: tuple[prompt_pairs.Answer, ...], prompt: str, spaced: bool | None) -> tuple[Tokens, ...]:
        """`spaced` is None where the letters decide."""
        found: list[Tokens] = []
        for answer in given:
            if isinstance(answer, int):
                if answer < 0:
                    raise BadRow(f"the id {answer} is negative", "an id is negative")
                found.append((answer,))
                continue
            text = answer if self.verbatim else answer.strip(_AROUND)
            if text and not self.verbatim:
                new_word = leading_space.starts_a_word(prompt, text) if spaced is None else spaced
                text = " " * (new_word or answer.startswith(" ")) + text
            if not (tokens := tuple(self.following(prompt[-_CONTEXT:], text))):
                raise BadRow("an answer is empty")
            found.append(tokens)
        return tuple(dict.fromkeys(found))
