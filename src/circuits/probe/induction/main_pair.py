"""The tables of tokens that show a verdict's circuit in the weights: those of its main feeder and induction head."""

from circuits.probe.induction.verdict import Verdict
from circuits.probe.model.anatomy import folding
from circuits.probe.model.anatomy.vocabulary import Vocabulary
from circuits.probe.nodes import parse_head
from circuits.probe.weights.circuit_tables import make_ov_table, make_qk_table
from circuits.probe.weights.table_result import CircuitTable

TOKENS = 100  # In each table. A report stores its tables whole, and with 1,000 tokens they would take 20 MB.


def main_pair_tables(vocabulary: Vocabulary, verdict: Verdict, seed: int) -> tuple[CircuitTable, ...]:
    """Return the composed QK table and the OV table of the verdict's strongest direct path into a key.

    Without such a path, as when a duplicate-token head feeds the queries, there is only the first induction head's OV
    table. There is none without induction heads, or if the model's norms cannot be folded into its weights.
    """
    if not verdict.induction_heads or folding.why_not_foldable(vocabulary.adapter, inputs=True):
        return ()
    paths = [edge for edge in verdict.edges if edge.into == "key" and not edge.through]
    if not paths:
        return (make_ov_table(vocabulary, parse_head(verdict.induction_heads[0]), TOKENS, seed=seed),)
    strongest = max(paths, key=lambda edge: edge.effect)
    head = parse_head(strongest.receiver)
    return (
        make_qk_table(vocabulary, head, parse_head(strongest.sender), TOKENS, seed=seed),
        make_ov_table(vocabulary, head, TOKENS, seed=seed),
    )
