import re
import warnings

import numpy as np
import pytest
import torch

from circuits import CircuitsError, CircuitsWarning
from circuits.handbuilt import Copy, Head, Match, Mlp, build, induction_model, planted, random_planted, rules

BLOCKS = {"token": 5, "position": 4, "previous": 5}
PREVIOUS, INDUCTION = rules.previous_token(4), rules.induction()
MATCH, COPY = Match("token", "token", 2), Copy("token", "token")
READER, WRITER = Mlp(Copy("previous", "token")), Mlp(Copy("token", "previous"))


@pytest.mark.parametrize(
    "layers, message",
    [
        ([PREVIOUS, INDUCTION], "a list for each layer, such as [[first_head], [second_head]], but layer 0 is a Head"),
        ([[PREVIOUS], READER], "layer 1 is an Mlp"),
        ([iter([PREVIOUS])], "layer 0 is a list_iterator"),
        ([{PREVIOUS}], "layer 0 is a set"),
        (PREVIOUS, "not a Head"),
        (None, "not None"),
        ([[[PREVIOUS]]], "layer 0 must hold only Heads and Mlps, not a list"),
        ([[Head]], "not the class Head"),
        ([[PREVIOUS], [INDUCTION, MATCH]], "layer 1 must hold only Heads and Mlps, not a Match: write Head([Match"),
        ([[PREVIOUS, COPY]], "not a Copy: write Head("),
        ([], "at least one Head"),
        ([[], []], "at least one Head"),
        ([[WRITER]], "at least one Head"),
        ([[PREVIOUS, Head(MATCH, COPY)]], "L0H1: looks must be a list of Match terms, not a Match: write Head([Match"),
        ([[Head(COPY)]], "not a Copy: write Head([...], copies="),
        ([[Head([MATCH, COPY])]], "but holds a Copy"),
        ([[Head(iter([MATCH]))]], "looks must be a list"),
        ([[Head([Match("token", "token", 2, COPY)])]], "not_at_start must be True or False, not a Copy"),
        ([[Head([MATCH], [COPY])]], "copies must be one Copy, not a list"),
        ([[Head([MATCH], MATCH)]], "copies must be one Copy, not a Match"),
        ([[Head(), Mlp(None)]], "MLP0: copies must be one Copy, not None"),
        ([[Head(), Mlp(COPY, COPY)]], "the threshold must be a number"),
        ([[Head(), Mlp(COPY, [1, 2])]], "one for each dimension"),
        ([[Head([Match("token", np.eye(5), 1)])]], "by its name, not as an array"),
        ([[Head([Match("token", "token", "20")])]], "must be a number"),
        ([[Head([Match("token", "token", [[1], [1, 2]])])]], "differ in length"),
        ([[Head([Match("token", "token", np.ones(5))])]], "a table of 5 by 5"),
        ([[Head([Match("token", "token", -np.inf)])]], "must be finite"),
        ([[Head(copies=Copy("token", "token", np.full((5, 5), np.nan)))]], "must be finite"),
    ],
)
def test_a_malformed_description_is_refused(layers, message):
    with pytest.raises(CircuitsError, match=re.escape(message)):
        build(BLOCKS, layers)


@pytest.mark.parametrize(
    "blocks, message",
    [
        (["token", "position"], "a dict of widths"),
        ({"token": 5}, "must include"),
        (BLOCKS | {"token": 0}, "the width of 'token' must be a whole number of at least 1"),
        (BLOCKS | {3: 3}, "must be a string"),
    ],
)
def test_malformed_blocks_are_refused(blocks, message):
    with pytest.raises(CircuitsError, match=message):
        build(blocks, [[Head()]])


def test_tuples_tensors_and_lists_of_numbers_are_taken():
    head = Head((Match("position", "position", 30 * torch.eye(4)),), Copy("token", "token", torch.tensor(2.0)))
    mlp = Mlp(Copy("token", "token", np.eye(5).tolist()), threshold=[0, 1, 2, 3, 4])
    model = build({name: np.int8(width) for name, width in BLOCKS.items()}, ((head, mlp),))
    assert model(torch.tensor([[0, 1, 4]]))[0].amax(-1).tolist() == pytest.approx([6, 5, 3])


@pytest.mark.parametrize(
    "layers, message",
    [
        ([[Head(PREVIOUS.looks)], [INDUCTION]], "L1H0 reads the block 'previous', which is all zeros: nothing writes"),
        ([[Head(copies=Copy("token", "previous", 0))], [INDUCTION]], "L1H0 reads .* nothing writes"),
        ([[PREVIOUS, INDUCTION]], "L0H1 reads the block 'previous' .* nothing earlier writes it. L0H0 does"),
        ([[INDUCTION], [PREVIOUS]], "L0H0 reads .* L1H0 does"),
        ([[WRITER, INDUCTION]], "L0H0 reads .* MLP0 does"),
        ([[Head(), WRITER, READER]], "MLP0 reads .* MLP0 does"),
        ([[Head([Match("previous", "token", 1)]), Head(copies=READER.copies)]], "L0H0, L0H1 read the block"),
        ([[INDUCTION] * 6], "L0H3 and 2 more read"),
    ],
)
def test_reading_an_empty_block_gets_a_warning(layers, message):
    with pytest.warns(CircuitsWarning, match=message) as caught:
        build(BLOCKS, layers)
    assert [warning.filename for warning in caught] == [__file__]


def test_sound_models_and_the_packages_own_get_none():
    with warnings.catch_warnings(action="error", category=CircuitsWarning):
        build(BLOCKS, [[READER, PREVIOUS]])
        build(BLOCKS, [[WRITER], [INDUCTION]])
        induction_model(4, 4, order=3, sharpness=0)
        planted("unread")
        assert "broken" in random_planted(4).description
