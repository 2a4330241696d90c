"""Two hand-built models that learn from shots: one by a function head, and one by an induction head."""

import numpy as np

import circuits
from circuits.handbuilt import Copy, Head, Match, Mlp, build, rules

N_TOKENS, N_CTX, N_INPUTS, ARROW = 56, 32, 24, 55
FUNCTION_HEAD, INDUCTION_HEAD = "L1H0", "L1H1"


def adding_model():
    """Shown lines "0 x 55 y" with y = x + 24, it answers x + 24. Without such a line it does not.

    Layer 0 marks each answer that is right. L1H0 attends to those marks, and writes "the task is on". Only then does
    L2H0 attend to the input, and write its answer. L1H1 is a weak induction head, and the other heads write nothing.
    """
    blocks = {"token": N_TOKENS, "position": N_CTX, "previous": N_TOKENS, "pair": N_TOKENS, "right": 1, "task": 1}
    plus = np.eye(N_TOKENS, k=N_INPUTS) * np.isin(range(N_TOKENS), range(1, N_INPUTS + 1))[:, None]
    is_arrow, is_first = np.eye(N_TOKENS)[ARROW], np.eye(N_CTX)[0]
    to_start = Match("token", "position", 20 * np.outer(is_arrow, is_first))
    idle = rules.sink(N_CTX)
    marking = [
        rules.offset(N_CTX, 2, Copy("token", "pair", plus)),
        rules.offset(N_CTX, 0, Copy("token", "pair")),
        rules.previous_token(N_CTX),
        idle,
        Mlp(Copy("pair", "right", np.ones((N_TOKENS, 1))), threshold=1),
    ]
    function_head = Head([to_start, Match("token", "right", 40 * is_arrow[:, None])], Copy("right", "task"))
    # With the task on, the last arrow scores above position 0. It holds the input in its block `previous`.
    to_last_arrow = [Match("position", "position", 6), Match("task", "token", 25 * is_arrow[None])]
    mover = Head([to_start, *to_last_arrow], Copy("previous", "token", 20 * plus))
    return build(blocks, [marking, [function_head, rules.induction(gain=0.1), idle, idle], [mover, idle, idle, idle]])


def adding_task(model, offset=N_INPUTS, **options):
    rows = [{"x": x, "y": x + offset} for x in range(1, N_INPUTS + 1)]
    return circuits.Task.from_template(model, rows, f"0 {{x}} {ARROW}", "{y}", **{"shots": 3} | options)


def labelling_task(toy):
    """Each item has one of two kinds, and each kind its label. The toy copies the label that followed the same kind."""
    rows = [{"item": item, "kind": 50 + item % 2, "label": 60 + item % 2} for item in range(1, 41)]
    return circuits.Task.from_template(toy, rows, "{item} {kind}", "{label}", shots=8)
