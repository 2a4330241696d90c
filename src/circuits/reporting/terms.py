"""The terms and abbreviations of the pages. A template explains each where it first stands: `terms("head", "KL")`."""

import re
from typing import NamedTuple


class Term(NamedTuple):
    """`name` and `meaning` make one sentence. `pattern` finds the term in a figure, if a figure can hold it."""

    name: str
    meaning: str
    pattern: str | None = None


TERMS = {
    # A model's parts
    "head": Term("L5H1", "is an attention head: layer 5, head 1, both counted from zero.", r"L\d+H\d"),
    "MLP": Term("MLP3", "is the multilayer perceptron, or feed-forward part, of layer 3.", "MLP"),
    "node": Term("A node", "is a head or an MLP."),
    "edge": Term("An edge", "is the direct path from the output of one node to an input of a later one."),
    "ends": Term("embed", "is the tokens' embedding, where every path starts, and “logits” the output, where it ends."),
    "qkv": Term(
        "Queries, keys and values (q, k, v)",
        "are a head's three inputs. Queries and keys decide where it attends, and values what it takes from there.",
        r"\b(query|queries|key|keys)\b",
    ),
    "weights": Term(
        "W with Q, K or V",
        "is the matrix by which a head reads those from the residual stream. By W with O, shown transposed, it writes.",
        "W<sub>",
    ),
    "QK": Term("QK", "(query and key) weights decide where a head attends, here from token to token.", r"\bQK\b"),
    "OV": Term("OV", "(output and value) weights decide which token it then raises.", r"\bOV\b"),
    # A mechanism
    "span": Term(
        "A span",
        "is a named place in each prompt. END is the token after which the model predicts, “changed” those that differ "
        "in the corrupt prompt, “answer” where the answer stands, NAME+1 the token after a span, and “other” the rest.",
    ),
    "group": Term("A group", "is the heads, or the MLPs, that read from one span and write at one span."),
    "effect": Term(
        "An effect",
        "is the faithfulness that the circuit loses when a part carries what it did on the corrupt prompt. 1 is all.",
    ),
    # Induction
    "induction": Term(
        "Induction", "predicts what followed a token's earlier occurrence: [A][B] … [A] → [B].", "induction"
    ),
    "right token": Term("The right token", "is the one that followed the current token before.", "right token"),
    "feeder": Term("A feeder", "is an earlier head that tells the induction heads where to look.", "feeder"),
    "composition": Term(
        "K-composition",
        "means that a head's keys are made from an earlier head's output, and Q-composition that its queries are.",
    ),
    "pair": Term("A token repeats a pair", "if it has followed the token before it earlier in the text too."),
    "match": Term(
        "A head's match length",
        "is how many repeated tokens it needs for half of the attention that a whole repeat gets.",
        "match length",
    ),
    "loose": Term("A loose match", "is a repeat in other tokens, such as capitalised words.", "Loose match"),
    "follower": Term(
        "Followers", "are the tokens that came after the earlier occurrences of the current token.", "follower"
    ),
    # Measures
    "logit": Term("A logit", "is the model's score for a token, before the softmax makes it a probability.", "logit"),
    "logit_diff": Term("logit_diff", "is the answer's logit minus the wrong answer's.", "logit_diff"),
    "prob_diff": Term("prob_diff", "is the answer's probability minus the wrong answer's.", "prob_diff"),
    "logprob": Term("logprob", "is the log of the answer's probability.", "logprob"),
    "loss": Term("The loss", "of a token is minus the log of the probability that the model gave it.", r"\bloss\b"),
    "nats": Term("Nats", "are units of the natural log: one nat is a factor of 2.7 in probability.", r"\bnats\b"),
    "KL": Term(
        "The KL",
        "(Kullback–Leibler divergence) says how far a whole prediction is from the model's own. It is 0 if they agree.",
        r"\bkl\b",
    ),
    "interval": Term("Brackets and whiskers", "are 95% confidence intervals.", r'"error_[xy]"'),
    # The cost of attention
    "FLOPs": Term("FLOPs", "are floating-point operations, and a GiB is 2³⁰ bytes.", "FLOPs"),
    "core": Term(
        "Attention's core",
        "computes the scores of all pairs of tokens, and their weighted sum. At the crossover it is half of the work.",
        "attention's core",
    ),
    "KV cache": Term("The KV cache", "holds the keys and values of all tokens so far.", "KV cache"),
    "tiled": Term("A tiled kernel", "such as FlashAttention never holds all scores at once.", "tiled kernel"),
}


def terms_in(text: str) -> list[str]:
    """Return the keys of the terms that this text uses."""
    return [key for key, term in TERMS.items() if term.pattern and re.search(term.pattern, text, re.IGNORECASE)]
