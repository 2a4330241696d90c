"""`circuits.ov_table` and `circuits.qk_table`: a head's circuits as tables of tokens, as in Elhage et al. 2021.

An induction head has a diagonal in both. Its OV table says that attending to B raises B. Its QK table, composed with a
previous-token head, says that the query of A matches the key at the position after A.
"""

from collections.abc import Iterable
from itertools import islice
from numbers import Integral
from typing import Any

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from circuits import memory
from circuits.errors import require, require_choice, require_count, require_seed
from circuits.probe.engine.known_tokens import probe_vocabulary
from circuits.probe.model.anatomy import folding
from circuits.probe.model.anatomy.vocabulary import Vocabulary
from circuits.probe.model.bridge.adapter import Adapter
from circuits.probe.model.loading.any_model import ModelLike
from circuits.probe.model.running.open_model import open_model
from circuits.probe.nodes import Head, HeadLike, parse_head
from circuits.probe.weights import attention_score, token_circuits
from circuits.probe.weights.composition import GATE_NOTE
from circuits.probe.weights.effective_embedding import EMBEDDINGS, TokenEmbeddings
from circuits.probe.weights.head_matrices import total_head_width
from circuits.probe.weights.table_result import CircuitTable
from circuits.provenance import records_options, sha256

TableTokens = int | str | Iterable[int] | Iterable[str]

TOKENS = 1000  # In a table, by default.
MAX_TOKENS = 5000  # A table of so many has 25 million entries, and its JSON about 250 MB.
ROTARY_DISTANCE = 20  # Positions from the query back to the key, by default. It is about that of the verdict's probes.
_BYTES_PER_ENTRY = 32  # The entry in float32, in float64 before and after rounding, and a copy while it is ranked.


@records_options
def ov_table(
    model: ModelLike, head: HeadLike, tokens: TableTokens | None = None, *, embedding: str = "effective", seed: int = 0
) -> CircuitTable:
    """Tabulate a head's OV circuit: which logits are raised by attending to each token.

    Args:
        model: A name, a folder, or a loaded model.
        head: Such as "L9H9".
        tokens: The table's tokens, from 2 to 5,000: a list of ids, a list of strings that are one token each, a text
            whose distinct tokens are taken, or a number of random tokens. The default is 1,000 random ones,
            of those that the model knows.
        embedding: "effective" for what the first layer made of a token, or "raw" for its row of W_E.
        seed: Chooses the random tokens.

    Returns:
        A table. `table[i, j]` is what the head adds to the logit of `tokens[j]` when it attends fully to `tokens[i]`.
        `top1`, `top10` and `bottom10` are the shares of rows whose own token ranks so. `lead` is the mean of that
        token's entry minus the row's best other. `summary` says this in words, and `plot()` draws a heatmap.

    Caveats:
        Ranks are among the table's tokens, so they fall as the table grows. It shows the direct path from a token
        without context to the logits, as if the residual stream held nothing else: where the head attends plays no
        part, nor do the layers after the first. A model is refused if it is quantised, or if its keys are latent (MLA)
        or shared between layers.

    Example:
        >>> import circuits
        >>> table = circuits.ov_table(circuits.load("toy"), "L1H0")
        >>> table.top1, round(table.lead)
        (1.0, 20)
    """
    seed = require_seed(seed)
    require_choice("embedding", embedding, EMBEDDINGS)
    parsed_head = parse_head(head)
    with open_model(model) as adapter:
        adapter.parse_heads([parsed_head])
        return make_ov_table(probe_vocabulary(adapter), parsed_head, tokens, embedding, seed)


@records_options
def qk_table(
    model: ModelLike,
    head: HeadLike,
    through: HeadLike | None = None,
    tokens: TableTokens | None = None,
    *,
    distance: int | None = None,
    embedding: str = "effective",
    seed: int = 0,
) -> CircuitTable:
    """Tabulate a head's QK circuit: which tokens' keys are matched by each token's query.

    With `through`, the key is made from an earlier head's output, which is K-composition. If that head attends to the
    previous token, a diagonal says that the query of A matches the key at the position after A.

    Args:
        model: A name, a folder, or a loaded model.
        head: Such as "L5H5".
        through: A head of an earlier layer. Without it, the key reads the token at its own position.
        tokens: The table's tokens, from 2 to 5,000: a list of ids, a list of strings that are one token each, a text
            whose distinct tokens are taken, or a number of random tokens. The default is 1,000 random ones,
            of those that the model knows.
        distance: How many positions the key stands before the query. It matters only with rotary positions, and is
            then 20 by default, or as far as the head's window reaches.
        embedding: "effective" for what the first layer made of a token, or "raw" for its row of W_E.
        seed: Chooses the random tokens.

    Returns:
        A table. `table[i, j]` is the attention score, before the softmax, of the query of `tokens[i]` for a key that
        has read `tokens[j]`. `top1`, `top10` and `bottom10` are the shares of rows whose own token ranks so. `lead` is
        the mean of that token's entry minus the row's best other. `summary` says this in words, and `plot()` draws a
        heatmap.

    Caveats:
        A rank ignores size, and weights do not say where `through` attends: many heads give a faint diagonal, so
        compare their `lead`, within one model. Scores are as if the residual stream held only the token, without
        positions or biases, and can be many times those of a real run. A model is refused if it is quantised, or if its
        keys are latent (MLA) or shared between layers.

    Example:
        >>> import circuits
        >>> toy = circuits.load("toy")
        >>> circuits.qk_table(toy, "L1H0", through="L0H0").top1, circuits.qk_table(toy, "L1H0").top1
        (1.0, 0.0)
    """
    seed = require_seed(seed)
    require_choice("embedding", embedding, EMBEDDINGS)
    parsed_head = parse_head(head)
    feeder = None if through is None else parse_head(through)
    with open_model(model) as adapter:
        adapter.parse_heads([parsed_head])
        if feeder is not None:
            adapter.parse_heads([feeder])
            require(
                feeder.layer < parsed_head.layer, f"{parsed_head} cannot read {feeder}, which is in no earlier layer"
            )
        return make_qk_table(probe_vocabulary(adapter), parsed_head, feeder, tokens, embedding, seed, distance)


def make_ov_table(
    vocabulary: Vocabulary, head: Head, tokens: TableTokens | None, embedding: str = "effective", seed: int = 0
) -> CircuitTable:
    """Do the work of `ov_table` on the model that `vocabulary` carries."""
    ids = _token_ids(vocabulary, tokens, seed)
    _require_possible(vocabulary.adapter, "the OV circuit", len(ids))
    table = token_circuits.ov_circuit(TokenEmbeddings(vocabulary, embedding), head, ids)
    notes = [GATE_NOTE] if vocabulary.adapter.has_gated_heads else []
    return _result(vocabulary, "ov", head, None, ids, table, notes, embedding=embedding)


def make_qk_table(
    vocabulary: Vocabulary,
    head: Head,
    through: Head | None,
    tokens: TableTokens | None,
    embedding: str = "effective",
    seed: int = 0,
    distance: int | None = None,
) -> CircuitTable:
    """Do the work of `qk_table` on the model that `vocabulary` carries."""
    adapter = vocabulary.adapter
    longest = attention_score.longest_distance(adapter, head.layer)
    if distance is None:
        distance = min(ROTARY_DISTANCE if adapter.has_rotary_positions else 1, longest)
    distance = require_count(f"the distance that {head} looks back", distance, 0, longest)
    ids = _token_ids(vocabulary, tokens, seed)
    _require_possible(adapter, "the QK circuit", len(ids))
    table = token_circuits.qk_circuit(TokenEmbeddings(vocabulary, embedding), head, through, ids, distance)
    notes = []
    if adapter.has_rotary_positions:
        notes.append(f"Positions are rotary, and this table is for a key at a distance of {distance:,} from the query.")
    if through is not None and adapter.has_gated_heads:
        notes.append(GATE_NOTE)
    return _result(vocabulary, "qk", head, through, ids, table, notes, embedding=embedding, distance=distance)


def _token_ids(vocabulary: Vocabulary, tokens: Any, seed: int) -> Int[Tensor, "token"]:
    """Turn the argument `tokens` into distinct ids. Random ones are sorted, and the user's keep their order."""
    if tokens is None:
        tokens = TOKENS
    if isinstance(tokens, Integral):
        count = require_count("the number of tokens", tokens, 2, MAX_TOKENS)
        ids = np.sort(np.random.default_rng(seed).permutation(vocabulary.ordinary_ids)[:count]).tolist()
    elif isinstance(tokens, str):
        ids = vocabulary.tokenize(tokens)
    else:
        if hasattr(tokens, "tolist"):
            tokens = tokens.tolist()
        require(isinstance(tokens, Iterable), f"tokens must be ids, strings, a text or a number, not {tokens!r}")
        ids = [_token_id(vocabulary, token) for token in islice(tokens, MAX_TOKENS + 1)]
        require(len(ids) <= MAX_TOKENS, f"a table takes at most {MAX_TOKENS:,} tokens")
    distinct_ids = list(dict.fromkeys(ids))
    require(
        2 <= len(distinct_ids) <= MAX_TOKENS,
        f"a table needs from 2 to {MAX_TOKENS:,} different tokens, not {len(distinct_ids):,}",
    )
    return torch.tensor(distinct_ids)


def _token_id(vocabulary: Vocabulary, token: Any) -> int:
    if not isinstance(token, str):
        return require_count("a token's id", token, 0, vocabulary.size - 1)
    ids = vocabulary.tokenize_after(".", token)
    require(len(ids) == 1, f"{token!r} is not one token, but {list(vocabulary.token_texts(ids))}")
    return ids[0]


def _require_possible(adapter: Adapter, purpose: str, n_tokens: int) -> None:
    """Refuse a model whose norms cannot be folded into its weights, and a table that would not fit in memory."""
    folding.require_foldable(adapter, purpose, inputs=True)
    n_floats = (4 * n_tokens + 6 * total_head_width(adapter)) * adapter.d_model  # Embeddings, and a layer's weights.
    need = _BYTES_PER_ENTRY * n_tokens**2 + 4 * n_floats
    memory.require_room(need, f"a table of {n_tokens:,} tokens in {adapter.name}", adapter.device)


def _result(
    vocabulary: Vocabulary,
    circuit: str,
    head: Head,
    through: Head | None,
    ids: Int[Tensor, "token"],
    table: Float[Tensor, "token token"],
    notes: list[str],
    **settings: Any,
) -> CircuitTable:
    return CircuitTable(
        circuit=circuit,
        head=str(head),
        through=None if through is None else str(through),
        tokens=tuple(vocabulary.token_texts([token])[0] for token in ids.tolist()),
        ids=ids.numpy(),
        table=table.cpu().double().numpy().round(token_circuits.DECIMALS) + 0.0,  # Adding 0 turns −0 into 0.
        notes=tuple(notes),
        provenance=vocabulary.adapter.provenance(**settings, **vocabulary.settings, tokens_sha256=sha256(ids)),
    )
