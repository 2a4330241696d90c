"""Train a small attention-only model, and watch its induction circuit form."""
