"""A task: pairs of prompts that differ in what matters, and the answers to read off."""

from __future__ import annotations

import copy
import hashlib
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, InitVar, dataclass, field
from typing import Any

import numpy as np
import torch
from jaxtyping import Bool, Int
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from circuits import memory, torch_modes
from circuits.errors import CircuitsError, require
from circuits.probe.model.anatomy.vocabulary import Vocabulary
from circuits.probe.model.bridge import capabilities
from circuits.probe.model.bridge.adapter import Adapter
from circuits.probe.model.loading.any_model import ModelLike
from circuits.probe.model.running.access import open_model
from circuits.probe.tasks import padding
from circuits.probe.tasks.answers import Answers
from circuits.probe.tasks.files.prompt_pairs import Pairs, read
from circuits.probe.tasks.text import encode_pairs
from circuits.provenance import sha256

_PER_EXAMPLE = ("clean", "corrupt", "positions", "answers", "wrong_answers")


@dataclass(frozen=True, eq=False, repr=False)
class Task:
    """Token ids, as tensors, arrays or lists.

    The prediction made at `positions[i]` is scored against `answers[:, i]`. Positions are shared, [n], or
    given per example, [example, n]; negative ones count from the end. Pad shorter examples on the right,
    with any token: nothing after an example's last position is read.

    With a tokenizer's padded batch, give its `attention_mask`, which holds for both prompts. Padding on either side is
    then left out, and negative positions count from each row's own end.

    `rows` numbers the examples, also in the parts that a metric function gets: from 0, or as in the task's file.
    """

    clean: Int[Tensor, "example pos"]
    corrupt: Int[Tensor, "example pos"]
    positions: Int[Tensor, "*example n"]
    answers: Int[Tensor, "example n"]
    wrong_answers: Int[Tensor, "example n"] | None = None
    _: KW_ONLY
    attention_mask: InitVar[Any] = None
    rows: tuple[int, ...] = field(default=(), init=False)
    # Of a task made from text: its tokens as text, what was decided on the way, and answers that are no single token.
    token_texts: tuple[dict[str, Any], ...] = field(default=(), init=False)
    notes: tuple[str, ...] = field(default=(), init=False)
    full_answers: tuple[Answers, ...] = field(default=(), init=False)
    _names: dict[str, Int[Tensor, "example"]] = field(default_factory=dict, init=False)
    _made: dict[str, Any] = field(default_factory=dict, init=False)
    _padded_here: bool = field(default=False, init=False)  # All after an example's last position is our padding.
    _extras: dict[str, Tensor] = field(default_factory=dict, init=False)  # By example, so that parts keep them.

    def __post_init__(self, attention_mask: Any) -> None:
        for name in _PER_EXAMPLE:
            if name != "wrong_answers" or self.wrong_answers is not None:
                object.__setattr__(self, name, as_token_ids(name, getattr(self, name)))
        require(self.clean.ndim == self.corrupt.ndim == 2, "clean and corrupt must be token ids [example, pos]")
        (examples, length), (others, other_length) = self.clean.shape, self.corrupt.shape
        require(examples == others, f"there are {examples} clean prompts and {others} corrupt ones")
        require(length == other_length, f"in every row, clean has {length} tokens and corrupt {other_length}")
        require(
            self.positions.ndim == 1 or self.positions.shape[:-1] == (examples,),
            f"positions must have shape [n] or [{examples}, n], not {list(self.positions.shape)}",
        )
        require(
            self.positions.min() >= -length and self.positions.max() < length,
            f"positions must lie inside the prompts, from 0 to {length - 1}",
        )
        if attention_mask is not None:
            mask = as_token_ids("attention_mask", torch.as_tensor(attention_mask).long())
            clean, corrupt, positions = padding.moved_to_the_right(self.clean, self.corrupt, self.positions, mask)
            vars(self).update(clean=clean, corrupt=corrupt, positions=positions, _padded_here=True)
            if (mask.diff(dim=1) > 0).any():
                self._made["padding_moved"] = True
        object.__setattr__(self, "positions", self.positions % length)
        object.__setattr__(self, "rows", tuple(range(examples)))
        shape = [examples, self.positions.shape[-1]]
        for name, ids in (("answers", self.answers), ("wrong_answers", self.wrong_answers)):
            if ids is not None:
                require(
                    list(ids.shape) == shape, f"{name} must have shape [example, n] = {shape}, not {list(ids.shape)}"
                )

    @classmethod
    @torch_modes.default_modes()
    def from_prompts(
        cls,
        model: ModelLike,
        pairs: Pairs,
        *,
        verbatim: bool = False,
        columns: Mapping[str, str | None] | None = None,
        skip_bad: bool = False,
    ) -> Task:
        """From a file (a table, JSON or Parquet), a DataFrame or dicts, with `clean`, `corrupt`, `answer` (or
        `answer_id`) and optionally `wrong_answer` (or `wrong_answer_id`). `columns` maps those names to the file's.

        A prompt is text or a list of chat messages. An answer is text of any length, an id, or a list of them.
        Spaces after a prompt are dropped, and an answer that starts a new word gets its leading space; `verbatim`
        turns that off. Bad rows are an error, or with `skip_bad` are dropped with a warning.

        Where answers are sets or several tokens, `answers` holds the first token of the first. Every metric sees
        all of them.
        """
        table = read(pairs, columns)
        with open_model(model) as adapter:
            vocabulary = Vocabulary(adapter)
            rows, notes = encode_pairs.encode(vocabulary, table, verbatim, skip_bad)
        examples, answers = zip(*rows, strict=True)
        memory.require_room(6 * 8 * len(rows) * max(len(one.clean) for one in examples), "these prompts, padded")
        clean, corrupt = (
            pad_sequence([torch.tensor(getattr(one, name)) for one in examples], True, vocabulary.first_token)
            for name in ("clean", "corrupt")
        )
        firsts = (
            torch.tensor([[one[0][0]] for one in side]) if side[0] else None for side in zip(*answers, strict=True)
        )
        task = cls(clean, corrupt, torch.tensor([[len(one.clean) - 1] for one in examples]), *firsts)  # type: ignore[arg-type]
        named = set.intersection(*(set(one.names) for one in examples))
        spelled, bos = (
            tuple(_spelled(*row, vocabulary.token_texts) for row in rows),
            vocabulary.token_texts([vocabulary.first_token])[0],
        )
        as_text = [["".join(own).removeprefix(bos).strip() for own in row.values()] for row in spelled]
        columns = table.columns and dict(table.columns)
        options = {"verbatim": bool(verbatim), "columns": columns, "skip_bad": bool(skip_bad)}
        return amended(
            task,
            rows=tuple(one.number for one in examples),
            _made={
                "single_tokens": all(answer.plain for answer in answers),
                "prompts_sha256": sha256(as_text),
                "task_options": options,
            },
            _padded_here=True,
            token_texts=spelled,
            notes=tuple(notes),
            full_answers=() if all(one.plain for one in answers) else answers,
            _names={name: torch.tensor([one.names[name] for one in examples]) for name in sorted(named)},
        )

    @property
    def provenance(self) -> dict[str, Any]:
        """`task_sha256` is of the token ids that are read. `prompts_sha256` is of the text, whatever its tokenizer."""
        read, length = read_mask(self), int(example_lengths(self).max())
        prompts = (
            ids.where(read, -1)[:, :length].contiguous().numpy().astype("<i8") for ids in (self.clean, self.corrupt)
        )
        digests = [hashlib.sha256(ids.tobytes()).hexdigest() for ids in prompts]
        return {
            "task_sha256": sha256(digests, read_positions(self), self.answers, self.wrong_answers, self.full_answers),
            **self._made,
        }

    def __len__(self) -> int:
        return len(self.clean)

    def __repr__(self) -> str:
        answers = f"{self.answers.shape[1]} answers each"
        if self.token_texts:
            answers = ", ".join(f"{name} {'|'.join(own)[:60]!r}" for name, own in list(self.token_texts[0].items())[2:])
            answers = f"the first with {answers}"
        return "\n".join([f"Task({len(self)} pairs of up to {self.clean.shape[1]} tokens, {answers})", *self.notes])


def _spelled(
    example: encode_pairs.Example, answers: Answers, spell: Callable[..., tuple[str, ...]]
) -> dict[str, list[str]]:
    """One answer is listed token by token, and a set, under the plural, answer by answer."""
    spelled = {"clean": list(spell(example.clean)), "corrupt": list(spell(example.corrupt))}
    for name, side in zip(("answer", "wrong_answer"), answers, strict=True):
        if len(side) == 1:
            spelled[name] = list(spell(side[0]))
        elif side:
            spelled[f"{name}s"] = ["".join(spell(tokens)) for tokens in side]
    return spelled


def amended(task: Task, **fields: Any) -> Task:
    """A copy with other fields, also those that the constructor does not take."""
    changed = copy.copy(task)
    vars(changed).update(fields)
    return changed


def read_positions(task: Task) -> Int[Tensor, "example n"]:
    return task.positions.expand(task.answers.shape)


def example_lengths(task: Task) -> Int[Tensor, "example"]:
    """Up to each example's last position."""
    return read_positions(task).amax(1) + 1


def subset(task: Task, indices: Int[Tensor, "index"], length: int, device: torch.device) -> Task:
    """The first `length` tokens of some examples, on a device, with positions per example."""
    chosen, fields = indices.tolist(), {}
    for name in _PER_EXAMPLE:
        if (ids := read_positions(task) if name == "positions" else getattr(task, name)) is not None:
            fields[name] = (ids[indices, :length] if name in ("clean", "corrupt") else ids[indices]).to(device)
    return amended(
        task,
        **fields,
        rows=tuple(task.rows[index] for index in chosen),
        full_answers=task.full_answers and tuple(task.full_answers[index] for index in chosen),
        _extras={name: values[indices].to(device) for name, values in task._extras.items()},
    )


def read_mask(task: Task) -> Bool[Tensor, "example pos"]:
    position = torch.arange(task.clean.shape[1], device=task.clean.device)
    return position < example_lengths(task)[:, None]


def require_fit(task: Task, adapter: Adapter) -> None:
    require(
        isinstance(task, Task),
        f"the task must be a circuits.Task, not a {type(task).__name__}: Task.from_prompts makes one from a file",
    )
    length = int(task.positions.max()) + 1
    require(length <= adapter.n_ctx, f"the prompts have {length} tokens, past the model's context of {adapter.n_ctx}")
    capabilities.extend_to_length(adapter, task.clean.shape[1])
    for name in ("clean", "corrupt", "answers", "wrong_answers"):
        ids = getattr(task, name)
        require(
            ids is None or (ids.min() >= 0 and ids.max() < adapter.d_vocab),
            f"{name} holds a token id outside the model's vocabulary, 0 to {adapter.d_vocab - 1}",
        )
    most = max((token for one in task.full_answers for side in one for tokens in side for token in tokens), default=0)
    require(
        most < adapter.d_vocab, f"an answer holds a token id outside the model's vocabulary, 0 to {adapter.d_vocab - 1}"
    )


def require_usable(task: Task, adapter: Adapter) -> None:
    """Refuses a caller's task that does not fit the model, or in which the model would read padding as text."""
    require_fit(task, adapter)
    if not task._padded_here:
        for tokens in (task.clean, task.corrupt):
            padding.require_none_read(adapter, tokens, example_lengths(task), task.rows)


def as_token_ids(name: str, values: Any) -> Tensor:
    try:
        ids = (values if isinstance(values, Tensor) else torch.from_numpy(np.array(values))).cpu()
    except (TypeError, ValueError) as error:
        raise CircuitsError(
            f"{name} must be whole numbers, in rows of one length (for text: Task.from_prompts)"
        ) from error
    require(ids.numel(), f"{name} is empty")
    require(
        not (ids.is_floating_point() or ids.is_complex() or ids.dtype == torch.bool),
        f"{name} must be whole numbers, not {ids.dtype}",
    )
    with torch.inference_mode(False):
        return ids.long().clone()
