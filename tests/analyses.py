"""One call of every analysis, for the tests that must hold of all of them."""

import circuits

TEXT = "A" + " B C" * 20
ON_A_TASK = {
    "patch_heads": lambda model, task: circuits.patch_heads(model, task),
    "top": lambda model, task: circuits.patch_heads(model, task, top=2),
    "ablate": lambda model, task: circuits.ablate(model, task, "L0H0", method="mean", metric="kl"),
    "patch_path": lambda model, task: circuits.patch_path(model, task, "L0H0", "L1H0", metric="accuracy"),
    "patch_senders": lambda model, task: circuits.patch_senders(model, task, "L1H0", metric="logprob"),
    "logit_attribution": lambda model, task: circuits.logit_attribution(model, task),
}
ANALYSES = ON_A_TASK | {
    "score_heads": lambda model, task: circuits.score_heads(model, n_sequences=2),
    "text": lambda model, task: circuits.score_heads(model, text=TEXT),
    "attention": lambda model, task: circuits.attention(model, "L0H0"),
    "confirm": lambda model, task: circuits.confirm(model, n_sequences=4),
    "report": lambda model, task: circuits.report(model, n_sequences=4),
    "composition": lambda model, task: circuits.composition(model),
    "ov_copying": lambda model, task: circuits.ov_copying(model),
    "ov_table": lambda model, task: circuits.ov_table(model, "L1H0", 8),
    "qk_table": lambda model, task: circuits.qk_table(model, "L1H0", through="L0H0", tokens=8),
    "in_context_score": lambda model, task: circuits.in_context_score(model, TEXT, heads="L1H0", early=5, late=20),
    "study_text": lambda model, task: circuits.study_text(model, TEXT, "L1H0", context=16, draws=1),
    "profile_heads": lambda model, task: circuits.profile_heads(model, "L1H0", n_sequences=4),
    "reach": lambda model, task: circuits.reach(model, [16], n_sequences=1),
}
