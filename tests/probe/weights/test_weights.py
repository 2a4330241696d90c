import warnings

import numpy as np
import plain
import pytest
import torch
from families import tiny
from numpy.testing import assert_allclose

import circuits
from circuits.handbuilt import Head, Match, build, planted, rules

pytestmark = pytest.mark.usefixtures("no_trials")


@pytest.mark.parametrize("into", "qkv")
def test_composition_is_the_formula_on_whole_folded_matrices(into):
    model = circuits.load(tiny("gpt2"))
    before = [parameter.clone() for parameter in model.parameters()]
    ours = circuits.composition(model, into).scores
    assert all(map(torch.equal, before, model.parameters()))

    centre = torch.eye(32) - 1 / 32

    def folded(layer, kind, head):
        return (
            centre @ torch.diag(model.blocks[layer].ln1.weight) @ getattr(model.blocks[layer].attn, f"W_{kind}")[head]
        )

    ov = folded(0, "V", 1) @ model.W_O[0, 1]
    qk = folded(2, "Q", 3) @ folded(2, "K", 3).T
    other = {"q": qk, "k": qk.T, "v": folded(2, "V", 3) @ model.W_O[2, 3]}[into]
    assert ours[0, 1, 2, 3] == pytest.approx(((ov @ other).norm() / ov.norm() / other.norm()).item(), rel=1e-4)

    found = circuits.composition(model, into)
    reads, read_strengths, _ = torch.linalg.svd(other / other.norm())
    best = (torch.linalg.svdvals(ov / ov.norm()) * read_strengths).norm()
    assert found.ceilings[0, 1, 2, 3] == pytest.approx(best.item(), rel=1e-4)
    assert found.overlaps[0, 1, 2, 3] == pytest.approx(((ov @ reads[:, :8]).norm() / ov.norm()).item() ** 2, rel=1e-3)


@pytest.mark.parametrize("into", "qkv")
def test_grouped_queries_compose_like_an_ungrouped_copy(into):
    grouped, ungrouped = tiny("llama"), tiny("llama", num_key_value_heads=4)
    ungrouped.load_state_dict(
        {
            name: weight.view(2, 8, 32).repeat_interleave(2, 0).flatten(0, 1)
            if "k_proj" in name or "v_proj" in name
            else weight
            for name, weight in grouped.state_dict().items()
        }
    )
    assert_allclose(*(circuits.composition(model, into).scores for model in (grouped, ungrouped)), atol=1e-6)


def test_the_planted_routes_show_in_the_weights():
    for name, route, other in (("unread", "k", "q"), ("query_route", "q", "k")):
        model = planted(name).model
        found = circuits.composition(model, route)
        assert (
            found.senders("L1H0")["L0H0"] > found.baseline > circuits.composition(model, other).scores[0, 0, 1, 0] == 0
        )


def test_a_perfect_pair_reaches_its_ceiling(toy):
    matching = Head([Match("token", "previous", 20)])
    model = build({"token": 16, "position": 8, "previous": 16}, [[rules.previous_token(8)], [matching]])
    found = circuits.composition(model)
    assert_allclose(
        [each[0, 0, 1, 0] for each in (found.scores, found.ceilings, found.overlaps)], [0.25, 0.25, 1], 1e-5
    )
    # Half of the toy's W_K, by squared norm, is the row that shuts out position 0.
    assert "the keys read 98% of what it writes; score 0.088, of at most 0.125" in repr(circuits.composition(toy))
    unread = circuits.composition(toy, "q")
    assert unread.overlaps[0, 0, 1, 0] == 0 and "perfect" not in repr(unread)
    assert "perfect pair" in repr(found) and "under the ceiling" not in repr(found)
    assert "perfect pair" in repr(circuits.composition(toy))


def test_effective_eigenvalues_are_those_of_the_full_circuit(trained):
    model = circuits.load(trained.folder)
    pairs = torch.stack([torch.zeros(63, dtype=torch.long), torch.arange(1, 64)], dim=1)
    stream = plain.activation(model, pairs, plain.name("resid", 1))[:, 1]
    with torch.no_grad():
        unembed = model.W_U - model.W_U.mean(1, keepdim=True)
        circuit = ((stream - stream.mean(0)) @ model.W_V[1, 0] @ model.W_O[1, 0] @ unembed)[:, 1:]
    spectrum = np.linalg.eigvals(circuit)
    expected = spectrum.sum().real / np.abs(spectrum).sum()
    assert circuits.ov_copying(model).eigenvalues[1, 0] == pytest.approx(expected, abs=1e-4)


def test_zero_heads_score_zero():
    model = planted("zoo").model
    assert (circuits.composition(model).scores[0, 1:, 1] == 0).all()
    copying = circuits.ov_copying(model)
    assert copying.eigenvalues[1, 1] == copying.top1[1, 1] == 0


def test_the_baseline_is_that_of_random_matrices(llama):
    found = circuits.composition(llama)
    assert found.baseline == pytest.approx(32**-0.5, rel=0.05) and "rotary" in found.notes[0]
    assert found.baseline_overlap == pytest.approx(np.nanmean(found.overlaps), rel=0.1)


def test_copying_is_signed():
    found = circuits.ov_copying(planted("negative").model)
    assert_allclose(found.eigenvalues[1], [1, -1], atol=1e-4)
    assert found.top1[1].tolist() == [1, 0]


def test_eigenvalues_are_those_of_the_full_circuit(trained):
    model = circuits.load(trained.folder)
    with torch.no_grad():
        unembed = model.W_U - model.W_U.mean(1, keepdim=True)
        circuit = (model.W_E @ model.W_V[1, 0] @ model.W_O[1, 0] @ unembed)[1:, 1:]
    spectrum, found = np.linalg.eigvals(circuit), circuits.ov_copying(model, embedding="raw")
    assert found.eigenvalues[1, 0] == pytest.approx(spectrum.sum().real / np.abs(spectrum).sum(), abs=1e-4)
    assert found.top1[1, 0] == pytest.approx((circuit.argmax(1) == torch.arange(63)).float().mean().item())


def through(model, layer, point, stream):
    """The linear map from the stream before a layer to one of its activations, with the norms' scales held at 1."""
    scales = [hook for hook in model.hook_dict if hook.endswith("hook_scale")]
    hooks = [(hook, lambda value, hook: torch.ones_like(value)) for hook in scales]
    tokens = torch.zeros(len(stream) + 1, 1, dtype=torch.long)

    def start(value, hook):
        return torch.cat([stream, 0 * stream[:1]]).view(value.shape)

    with warnings.catch_warnings(action="ignore"):
        found = plain.activation(model, tokens, point[1], [*hooks, (plain.name(point[0], layer), start)])
    return (found[:-1] - found[-1]).flatten(1)


def circuit_ends(model, layer, head):
    """A head's matrices as the model applies them, found by feeding it one basis vector at a time."""
    block, basis, found = model.blocks[layer], torch.eye(32), {}
    for site in "qkv":
        normed = f"{site}_norm" in block.attn.submodules
        each = through(model, layer, ("resid", f"blocks.{layer}.attn.hook_{site}{'_normed' * normed}"), basis)
        each = each.reshape(32, -1, model.cfg.d_head)
        found[site] = each[:, head * each.shape[1] // 4]
    z = torch.eye(4 * model.cfg.d_head).view(4, model.cfg.d_head, -1)[head]
    return found | {"o": through(model, layer, ("z", f"blocks.{layer}.hook_attn_out"), z)}


def test_every_familys_composition_is_that_of_its_measured_maps(family):
    sender, receiver = circuit_ends(family[1], 0, 1), circuit_ends(family[1], 2, 3)
    ov, qk = sender["v"] @ sender["o"], receiver["q"] @ receiver["k"].T
    for into, other in {"q": qk, "k": qk.T, "v": receiver["v"] @ receiver["o"]}.items():
        scores = circuits.composition(family[1], into).scores
        assert scores[0, 1, 2, 3] == pytest.approx(((ov @ other).norm() / ov.norm() / other.norm()).item(), rel=1e-3)
        assert np.isnan(scores[1, :, :2]).all()


def test_every_familys_copying_is_that_of_its_measured_maps(family):
    model, tokens = family[1], torch.arange(1, 96)
    head, ids = circuit_ends(model, 1, 2), torch.arange(96)[:, None]
    no_position = [("hook_pos_embed", lambda value, hook: 0 * value)] * ("pos_embed" in model._modules)
    embedded = plain.activation(model, ids, plain.name("resid", 0), no_position)[tokens, 0]
    logits = through(model, 2, ("resid_post", "unembed.hook_out"), embedded @ head["v"] @ head["o"])
    circuit = (logits - logits.mean(1, keepdim=True))[:, tokens].double()
    spectrum, found = np.linalg.eigvals(circuit), circuits.ov_copying(model, embedding="raw")
    assert found.eigenvalues[1, 2] == pytest.approx(spectrum.sum().real / np.abs(spectrum).sum(), abs=1e-3)
    assert found.top1[1, 2] == pytest.approx((circuit.argmax(1) == tokens - 1).float().mean().item())
