"""Each measure, on a head that is built to have a known answer."""

from dataclasses import replace
from string import ascii_lowercase

import numpy as np
import pandas as pd
import pytest
from families import reading, tokenizer_of

import circuits
from circuits import CircuitsError, CircuitsWarning
from circuits.handbuilt import Copy, Head, Match, build, induction_model, planted, random_planted, rules
from circuits.probe.tasks.files import word_pairs

T, STEMS = 64, [f"q{letter}" for letter in ascii_lowercase[:20]]
FORMS = {"plain": " {}".format, "case": lambda stem: f" {stem.title()}", "space": str, "pairs": " {}-o".format}
WORDS = ["<s>", "<unk>", *(form(stem) for form in FORMS.values() for stem in STEMS)]
PAIRS = [(stem, f"{stem}-o") for stem in STEMS]


def with_head(head, order=1, size=64):
    slots = [rules.token_block(step) for step in range(1, order + 1)]
    feeders = [rules.offset(T, step, Copy("token", slot)) for step, slot in enumerate(slots, 1)]
    return build({"token": size, "position": T} | dict.fromkeys(slots, size), [feeders, [head]])


def strict(order):
    """Rests on position 0 unless the last `order` tokens all match."""
    terms = [Match(rules.token_block(step), rules.token_block(step + 1), 40) for step in range(order)]
    rest = Match("position", "position", (40 * order - 20) * (np.indices((T, T))[1] == 0))
    return Head([*terms, rest], Copy("token", "token", 20))


def blind_to(*forms):
    """It takes these forms of a word for the plain one, and rests where nothing matches."""
    table = np.eye(len(WORDS))
    for form in forms:
        for stem in STEMS:
            table[WORDS.index(FORMS[form](stem)), WORDS.index(f" {stem}")] = 1
    rest = Match("position", "position", 20 * (np.indices((T, T))[1] == 0))
    head = Head([Match("token", "previous", 40 * table), rest], Copy("token", "token", 20))
    return reading(with_head(head, size=len(WORDS)), tokenizer_of(WORDS))


def profile(model, n_sequences=8, **options):
    return circuits.profile_heads(model, "L1H0", n_sequences=n_sequences, **options).to_dict()["heads"][0]


@pytest.mark.parametrize("name, length", [("toy", 1), ("query_route", 1), ("order_2", 2)])
def test_the_planted_circuits_match_lengths(name, length, short_search):
    plant = planted(name, disguise=1)
    (row,) = circuits.profile_heads(plant.model, n_sequences=8).to_dict()["heads"]
    assert ([row["head"]], row["match_length"]) == (plant.circuit["induction_heads"], length)
    assert (row["loose"], row["loose_space"], row["loose_pairs"]) == (None, None, None)


@pytest.mark.parametrize("order, length", [(3, 4), (5, 8)])
def test_a_head_that_needs_a_longer_match(order, length):
    row = profile(with_head(strict(order), order))
    assert row["match_length"] == length
    assert [point["attention"] for point in row["curve"]] == pytest.approx(
        [int(k >= order) for k in (1, 2, 4, 8, 16)], abs=1e-3
    )


def test_a_match_that_a_head_only_falls_back_on_does_not_count():
    row = profile(induction_model(order=2))
    one, two, *_ = row["curve"]
    assert row["match_length"] == 2
    assert [one["attention"], one["contested"], two["contested"]] == pytest.approx([1, 0, 0.5], abs=1e-3)


@pytest.mark.parametrize("form", ["plain", "case", "space", "pairs"])
def test_each_looseness_is_measured_apart(form):
    row = profile(blind_to(form), pairs=PAIRS)
    expected = [int(form == one) for one in ("case", "space", "pairs")]
    assert [row["loose"], row["loose_space"], row["loose_pairs"]] == pytest.approx(expected, abs=1e-3)


def test_a_word_of_several_tokens_is_matched_by_its_last():
    model = blind_to("pairs")
    kept, lost = ([(stem, f"{one} {two}") for stem, one, two in zip(STEMS, *order, strict=True)] for order in (
        ([stem.title() for stem in STEMS], [pair[1] for pair in PAIRS]),
        ([pair[1] for pair in PAIRS], [stem.title() for stem in STEMS]),
    ))  # fmt: skip
    assert [profile(model, pairs=own)["loose_pairs"] for own in (kept, lost)] == pytest.approx([1, 0], abs=1e-3)


@pytest.mark.parametrize(
    "slope, prefers, shares",
    [(1, "nearest", [0, 0, 1]), (-1, "first", [1, 0, 0]), (0, "frequent", [1 / 4, 1 / 2, 1 / 4])],
)
def test_which_occurrence_it_prefers(slope, prefers, shares):
    head = rules.induction(sharpness=100)
    row = profile(
        with_head(replace(head, looks=[*head.looks, Match("position", "position", slope * np.indices((T, T))[1])]))
    )
    assert row["prefers"] == prefers
    assert [row["first"], row["frequent"], row["nearest"]] == pytest.approx(shares, abs=1e-3)


def test_a_head_that_splits_its_attention_between_two_prefers_none():
    key = np.indices((T, T))[1]
    head = rules.induction(sharpness=100)
    later = Match("position", "position", np.where(key < 15, np.log(2), 0))  # The first gets as much as the middle two.
    row = profile(with_head(replace(head, looks=[*head.looks, later])))
    assert row["prefers"] is None and row["first"] == pytest.approx(row["frequent"], abs=1e-3)


def test_other_heads_and_models_get_no_profile():
    found = circuits.profile_heads(planted("zoo").model, [f"L0H{head}" for head in range(6)], n_sequences=8)
    assert {(row["match_length"], row["prefers"]) for row in found.heads} == {(None, None)}
    assert "No induction pattern" in repr(found) and "nan" not in repr(found).lower()
    nothing = circuits.profile_heads(planted("shortcut").model)
    assert nothing.heads == () and "no induction" in repr(nothing) and nothing.plot().data


def test_heads_that_share_a_small_vocabulary_in_a_short_context():
    plant = random_planted(376)
    rows = circuits.profile_heads(plant.model, plant.circuit["induction_heads"]).heads
    assert [(row["match_length"], len(row["curve"])) for row in rows] == [(1, 4)] * 5


@pytest.mark.parametrize(
    "content",
    [
        "dog,chien\ncat,chat\n",
        "\ufeffMy words\r\n\r\nEnglish;French\r\ndog;chien\r\n;\r\ncat;chat",
        "word\ttranslation\ndog\tchien\ncat\tchat\n",
        "Translation,Word\nchien,dog\nchat,cat\n",
        'Word, Translation\n"dog", "chien"\ncat, chat,\n',
        ",en,fr\n0,dog,chien\n1,cat,chat\n",
        "dog  chien\ncat chat\n",
        "My words\nid;English;part of speech;French;notes\n1;dog;noun;chien;\n2;cat;noun;chat;seen twice\n",
        "word, translation, as collected\nenglish,french\ndog,chien\ncat,chat\n",
    ],
)
def test_files_of_pairs(content, tmp_path):
    (tmp_path / "pairs.csv").write_text(content, newline="")
    assert word_pairs.read(tmp_path / "pairs.csv") == [("dog", "chien"), ("cat", "chat")]


@pytest.mark.parametrize(
    "name, content, pairs",
    [
        ("a.csv", "dog,chien\nof,de\nI,je", [("dog", "chien"), ("of", "de"), ("I", "je")]),
        ("a.csv", "word,term\nbig,large", [("word", "term"), ("big", "large")]),
        ("a.csv", "to,a\nof,de", [("to", "a"), ("of", "de")]),
        ("a.csv", "English,anglais\nof,de", [("English", "anglais"), ("of", "de")]),
        ("a.txt", "first premier\nsecond deuxième\n", [("first", "premier"), ("second", "deuxième")]),
        ("a.csv", "dog,perro\nto,a\ncat,gato", [("dog", "perro"), ("to", "a"), ("cat", "gato")]),
        ("a.csv", "dog,chien\nEnglish,anglais", [("dog", "chien"), ("English", "anglais")]),
        ("a.jsonl", '{"n": 1, "en": "a", "fr": "un"}\n{"fr": "de", "en": "of"}', [("a", "un"), ("of", "de")]),
        ("a.csv", "English,Swedish\ndog,hund", [("dog", "hund")]),
        ("a.csv", "a,b\n1,2\n3,4", [(1, 2), (3, 4)]),
        ("a.jsonl", '["dog", "chien"]\n{"en": "cat", "fr": "chat"}\n', [("dog", "chien"), ("cat", "chat")]),
        ("a.json", '{\n"dog": "chien"\n}', [("dog", "chien")]),
    ],
)
def test_short_words_ids_and_json_are_pairs(name, content, pairs, tmp_path):
    (tmp_path / name).write_text(content)
    assert word_pairs.read(tmp_path / name) == pairs


def test_a_frame_with_further_columns_and_a_title_that_may_be_a_pair(tmp_path):
    frame = pd.DataFrame({"n": [1, None], "English": ["dog", "cat"], "French": ["chien", "chat"]})
    assert word_pairs.read(frame) == [("dog", "chien"), ("cat", "chat")]
    for content in ("Source,Wikipedia\nenglish,french\ndog,chien", "de,en\nof,in", "word1,word2\ndog,chien"):
        (tmp_path / "a.csv").write_text(content)
        with pytest.raises(CircuitsError, match="may be a header .*or a pair.* word,translation"):
            word_pairs.read(tmp_path / "a.csv")
    (tmp_path / "a.csv").write_text("word,translation\nde,en\nof,in")
    assert word_pairs.read(tmp_path / "a.csv") == [("de", "en"), ("of", "in")]


def test_bad_pairs(tmp_path):
    model = blind_to()
    (tmp_path / "pairs.csv").write_text("qa,qa-o\nqb\n")
    (tmp_path / "three.csv").write_text("english,french,german\ndog,chien,Hund\nto,a,zu\ncat,chat,Katze\n")
    for pairs, message in (
        (tmp_path / "three.csv", "two words in each row"),
        ([], "no pairs"),
        (tmp_path / "pairs.csv", "row 2 .* has 1 cell"),
        (["qa"], "two words"),
        ([("x", "y")], "0 of the"),
    ):
        with pytest.raises(CircuitsError, match=message):
            profile(model, pairs=pairs)
    with pytest.warns(CircuitsWarning, match="1 of 21 word pairs were left out"):
        profile(model, pairs=[*PAIRS, ("qa", "unknown")])
