"""`circuits.attention`: the attention patterns of some heads, on given prompts or on a random repeated sequence."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from jaxtyping import Float, Float32
from torch import Tensor

from circuits import memory
from circuits.errors import require, require_seed
from circuits.probe.engine.driver import Driver
from circuits.probe.engine.known_tokens import probe_vocabulary
from circuits.probe.model.anatomy.vocabulary import Vocabulary
from circuits.probe.model.bridge import capabilities
from circuits.probe.model.bridge.adapter import Adapter, Site
from circuits.probe.model.loading.any_model import ModelLike
from circuits.probe.model.running import memory_estimates
from circuits.probe.model.running.open_model import open_model
from circuits.probe.nodes import Head, HeadLike
from circuits.probe.tasks.files import sources, texts, token_ids
from circuits.probe.tasks.generated.repeated_sequences import draw_repeated, random_generator
from circuits.probe.tasks.positions import examples_of_commonest_length
from circuits.probe.tasks.task import Task, task_of_sequences
from circuits.probe.tasks.text import encode_documents
from circuits.probe.tasks.validation import require_usable_task
from circuits.provenance import records_options, sha256
from circuits.results import Result

Pattern = Float32[np.ndarray, "query key"]
SHOWN_SEGMENT = 10  # The length of the repeated segment in the default sequence, short enough to read off a figure.


@dataclass(frozen=True, eq=False, repr=False)
class Attention(Result):
    """Attention patterns by head, as in `patterns["L5H1"][query, key]`.

    For several prompts, a pattern is the mean over those of the commonest length, since the positions of other prompts
    do not line up with theirs. `tokens` are those of the first such prompt, and `per_example` has every prompt.
    """

    tokens: tuple[str, ...]
    patterns: dict[str, Pattern]
    provenance: dict[str, Any]
    _each: dict[str, list[Pattern]]  # See `per_example`.

    @property
    def per_example(self) -> dict[str, list[Pattern]]:
        """For each head, the pattern on each prompt.

        With several prompts, it is empty in a result that was loaded from `--json` output, which holds only the means.
        """
        return self._each

    @property
    def _n_prompts(self) -> int:
        return self.provenance["examples"]

    def _bulky_json_fields(self) -> dict[str, Any]:
        """A saved file holds each prompt's pattern too, unless there is one prompt, whose pattern is the mean."""
        return {"per_example": self._each} if self._n_prompts > 1 else {}

    @classmethod
    def _fields_from_json(cls, content: dict[str, Any]) -> dict[str, Any]:
        if "per_example" in content:
            return {"_each": content["per_example"]}
        if content["provenance"]["examples"] == 1:
            return {"_each": {head: [pattern] for head, pattern in content["patterns"].items()}}
        return {"_each": {}}  # `--json` output leaves out each prompt's pattern, and so may an old result.

    def _rows(self) -> list[dict[str, Any]]:
        queries, keys = np.tril_indices(len(self.tokens))
        return [
            {"head": head, "query": query, "key": key, "attention": float(pattern[query, key])}
            for head, pattern in self.patterns.items()
            for query, key in zip(queries, keys, strict=True)
        ]

    def _summary(self) -> str:
        summary = f"Attention of {', '.join(self.patterns)} in {self.provenance['model']} on {len(self.tokens)} tokens"
        return f"{summary}: {self._mean_of}" if self._mean_of else summary

    @property
    def _mean_of(self) -> str:
        """Words that say which prompts were averaged. They are empty for a single prompt."""
        if self._n_prompts == 1:
            return ""
        # An old result has no "averaged_examples" (the indices of the averaged prompts), and is taken to average all.
        n_averaged = len(self.provenance.get("averaged_examples", range(self._n_prompts)))
        if n_averaged < self._n_prompts:
            return f"the mean of the {n_averaged} of {self._n_prompts} prompts that have this length"
        return f"the mean of {self._n_prompts} prompts"


@records_options
def attention(
    model: ModelLike,
    heads: HeadLike | Iterable[HeadLike],
    text: texts.TextLike | Task | None = None,
    *,
    seed: int = 0,
) -> Attention:
    """Record the attention patterns of some heads.

    Args:
        model: A name, a folder, or a loaded model.
        heads: One head or several, such as "L5H5".
        text: A string, token ids, a `Path`, a list of those, or a task, whose clean prompts are used. Ids get no BOS,
            so a pattern's positions are theirs. By default, a short random sequence that repeats.
        seed: Draws that random sequence.

    Returns:
        `patterns[head]` is [query, key], and `tokens` labels both axes. `per_example[head]` has each prompt's pattern.

    Caveats:
        For several prompts, `patterns` is the mean over only those of the commonest length. A pattern shows where a
        head looks, and not whether what it reads there matters: that takes patching.

    Example:
        >>> import circuits
        >>> model = circuits.load("toy")
        >>> pattern = circuits.attention(model, "L1H0", [0, 5, 7, 3, 5]).patterns["L1H0"]
        >>> int(pattern[4].argmax())  # From the second 5 to the token after the first.
        2
    """
    seed = require_seed(seed)
    with open_model(model) as adapter:
        vocabulary = Vocabulary(adapter)
        prompts = [repeated_ids(probe_vocabulary(adapter), seed)] if text is None else _as_prompts(vocabulary, text)
        return record_patterns(vocabulary, adapter.parse_heads(heads), *prompts)


def repeated_ids(vocabulary: Vocabulary, seed: int) -> list[int]:
    """A short random sequence in which one segment occurs twice."""
    rng = random_generator(seed, purpose="show")
    return draw_repeated(vocabulary, rng, count=1, segment_length=SHOWN_SEGMENT).tokens[0].tolist()


@memory.retried_in_smaller_batches
def record_patterns(vocabulary: Vocabulary, heads: Iterable[Head], *prompts: list[int]) -> Attention:
    """The patterns of these heads on prompts of token ids."""
    adapter = vocabulary.adapter
    heads = list(heads)
    lengths = np.array([len(prompt) for prompt in prompts])
    _require_runnable(adapter, prompts)
    _require_room(adapter, len(heads), lengths)
    # The driver first tests, on a few tokens, that padding a prompt leaves its activations as they are. A user's hook
    # may act only on late positions, so on a hooked model that test must be as long as the prompts.
    capabilities.prepare_checks_for_length(adapter, int(lengths.max()))

    heads_by_layer = defaultdict(list)
    for head in heads:
        heads_by_layer[head.layer].append(head.head)

    def keep(site: Site, pattern: Float[Tensor, "batch head query key"]) -> Float[Tensor, "batch chosen query key"]:
        _, layer = site
        return pattern[:, heads_by_layer[layer]].float()

    def kept_bytes(length: int) -> int:
        return 4 * len(heads) * length**2

    per_example: dict[str, list[Pattern]] = {str(head): [np.empty(0, np.float32)] * len(prompts) for head in heads}
    sites = [("pattern", layer) for layer in heads_by_layer]
    # Each batch gives its prompts' indices, the batch itself, and what `keep` returned at each site.
    batches = Driver(adapter).record(task_of_sequences(prompts), "clean", sites, keep=keep, extra_bytes=kept_bytes)
    for indices, _batch, kept in batches:
        for head in heads:
            padded_patterns = kept["pattern", head.layer][:, heads_by_layer[head.layer].index(head.head)].cpu().numpy()
            for index, padded in zip(indices, padded_patterns, strict=True):
                per_example[str(head)][index] = padded[: lengths[index], : lengths[index]].copy()

    averaged = examples_of_commonest_length(lengths).tolist()
    means = {head: np.mean([patterns[index] for index in averaged], axis=0) for head, patterns in per_example.items()}
    shown_prompt = prompts[averaged[0]]
    provenance = adapter.provenance(
        first_token=vocabulary.describe_token(shown_prompt[0]),
        examples=len(prompts),
        averaged_examples=averaged,
        text_sha256=sha256(prompts),
    )
    return Attention(vocabulary.token_texts(shown_prompt), means, provenance, per_example)


def _as_prompts(vocabulary: Vocabulary, given: Any) -> list[list[int]]:
    """The token ids of each prompt in `text`. A file of several documents, such as a CSV, gives a prompt for each."""
    if isinstance(given, Task):
        require_usable_task(given, vocabulary.adapter)
        return [ids[:length] for ids, length in zip(given.clean.tolist(), given.lengths.tolist(), strict=True)]
    # The items of a list are read one by one, so that an empty one is an error, and prompts keep their indices.
    is_list_of_prompts = isinstance(given, list | tuple) and len(given) > 0 and all(map(_is_prompt, given))
    prompts = []
    for item in given if is_list_of_prompts else [given]:
        for document in encode_documents.whole_documents(vocabulary, texts.read_short_in_default_column(item)):
            prompts.append(vocabulary.encode(document.text) if document.text else list(document.ids))
    return prompts


def _is_prompt(item: Any) -> bool:
    return isinstance(item, str) or sources.is_file(item) or token_ids.is_sequence(item)


def _require_runnable(adapter: Adapter, prompts: Sequence[list[int]]) -> None:
    longest = max(map(len, prompts))
    require(all(prompts), "a prompt has no tokens")
    require(longest <= adapter.n_ctx, f"there are {longest:,} tokens, past the model's context of {adapter.n_ctx:,}")


def _require_room(adapter: Adapter, n_heads: int, lengths: np.ndarray) -> None:
    """Refuses patterns that cannot all be kept, in float32 on the host, together with their mean."""
    longest = int(lengths.max())
    pattern_bytes = 4 * n_heads * (int((lengths**2).sum()) + longest**2)
    memory.require_room(pattern_bytes, f"the patterns of {n_heads} heads on {longest:,} tokens")
    if adapter.device.type == "cpu":  # The run then takes from the same memory.
        memory_estimates.require_room(adapter, memory_estimates.run_bytes(adapter, longest) + pattern_bytes, longest)
