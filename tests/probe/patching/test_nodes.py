"""MLPs, the embedding and the logits in interventions; positions; means by position; paths through MLPs."""

from functools import cache, partial

import numpy as np
import plain
import pytest
import torch
from comparisons import close
from families import tiny
from numpy.testing import assert_allclose
from reference import Reference, after, before
from shrunk import shrunk

import circuits
from circuits import Task

pytestmark = pytest.mark.filterwarnings("ignore::circuits.CircuitsWarning")
# How each is built, and its modules: what reads for the MLP, what the MLP's output leaves, and the last norm.
MODELS = {
    "gpt2": (lambda: tiny("gpt2"), "ln_2", "mlp", "transformer.ln_f"),
    "parallel": (lambda: tiny("neox"), "post_attention_layernorm", "mlp", "gpt_neox.final_layer_norm"),
    "one norm": (lambda: tiny("phi"), "mlp", "mlp", "model.final_layernorm"),
    "post-norm": (lambda: tiny("olmo2"), "mlp", "post_feedforward_layernorm", "model.norm"),
    "both norms": (lambda: tiny("gemma2"), "pre_feedforward_layernorm", "post_feedforward_layernorm", "model.norm"),
    "opt": (lambda: tiny("opt"), "final_layer_norm", "fc2", "model.decoder.final_layer_norm"),
    "multipliers": (
        lambda: shrunk("GraniteForCausalLM", num_hidden_layers=3),
        "post_attention_layernorm",
        "mlp",
        "model.norm",
    ),
    "scaled stream": (
        lambda: shrunk("Gemma4ForCausalLM"),
        "pre_feedforward_layernorm",
        "post_feedforward_layernorm",
        "model.norm",
    ),
}


def replacement(source, method):
    """In the example task, whose rows have 9, 13 and 13 tokens."""
    return {
        "resample": source,
        "zero": 0 * source,
        "mean": torch.cat([source[0, :9], source[1, :13], source[2, :13]]).mean(0).expand_as(source),
        "position_mean": torch.stack([source[0], source[1:].mean(0), source[1:].mean(0)]),
    }[method]


class Nodes(Reference):
    def __init__(self, build, reader, writer, final):
        super().__init__(build())
        self.bridge, self.final = circuits.load(self.model), self.model.get_submodule(final)
        self.readers, self.writers = ([getattr(block, name) for block in self.blocks] for name in (reader, writer))

    def giving(self, node, tokens, mask=True, method="resample"):
        """A hook that makes a node write what it does on these tokens, where the mask [example, pos] holds."""
        if node[0] == "L":
            layer, head = int(node[1]), int(node[3])
            place, module = before, self.output[layer]
            columns = (torch.arange(self.heads[layer]) == head).repeat_interleave(self.z(tokens, layer).shape[-1])
        else:
            place, module = (before, self.blocks[0]) if node == "embed" else (after, self.writers[int(node[3])])
            columns = torch.tensor([True])
        source, cells = (
            replacement(self.seen(tokens, place, module).view(*tokens.shape, -1), method),
            torch.as_tensor(mask).expand(tokens.shape)[..., None] & columns,
        )
        return place(
            module, lambda own: source.view(*tokens.shape, -1).where(cells, own.view(*tokens.shape, -1)).view(own.shape)
        )

    def changed(self, task, senders, through, mask=True, method="resample"):
        every = [(layer, head) for layer, count in self.heads.items() for head in range(count)]
        held = self.resampling(task.clean, every) if through else self.frozen(task.clean)
        return [*held, *(self.giving(node, task.corrupt, mask, method) for node in senders)]

    def path(self, task, senders, receiver, through, mask=True, method="resample"):
        changed = self.changed(task, senders, through, mask, method)
        if receiver[0] == "L":
            layer, fed = int(receiver[1]), []
            for module, columns in self.columns(layer)["v"].items():
                made = self.seen(task.clean, after, module, changed)
                fed.append(after(module, lambda own, made=made, columns=columns: made.where(columns, own)))
            return self.effect(
                task, task.clean, [self.setting(layer, [int(receiver[3])], self.z(task.clean, layer, fed))]
            )
        module = self.final if receiver == "logits" else self.readers[int(receiver[3])]
        read = self.seen(task.clean, before, module, changed)
        return self.effect(task, task.clean, [before(module, lambda _: read)])


@cache
def nodes_of(name):
    return Nodes(*MODELS[name])


@pytest.fixture(params=MODELS)
def nodes(request):
    return nodes_of(request.param)


def mask_of(*positions):
    """In the example task, whose rows end at 8, 12 and 12."""
    mask = torch.zeros(3, 14, dtype=torch.bool)
    for row, end in enumerate((9, 13, 13)):
        mask[row, [at + end * (at < 0) for at in positions]] = True
    return mask


@pytest.mark.parametrize("positions", [None, [6, -1]])
def test_mlps_and_the_embedding_are_ablated(nodes, task, positions):
    for chosen in (["MLP1"], ["embed"], ["MLP0", "L1H2", "MLP2"]):
        hooks = [nodes.giving(node, task.corrupt, mask_of(*positions) if positions else True) for node in chosen]
        close(
            circuits.ablate(nodes.bridge, task, chosen, positions=positions).per_example,
            nodes.effect(task, task.clean, hooks),
        )


@pytest.mark.parametrize("through", [False, True])
@pytest.mark.parametrize("receiver", ["logits", "MLP2", "L2H1"])
def test_paths_among_all_kinds_of_node(nodes, task, receiver, through):
    options = dict(into="v", through_mlps=through)
    found = circuits.patch_senders(nodes.bridge, task, receiver, **options)
    close(found.per_example[0, 3], nodes.path(task, ["L0H3"], receiver, through))
    if receiver != "L2H1":  # From the receiving MLP's own layer, which a parallel block makes zero.
        assert_allclose(found.per_example[2, 0], nodes.path(task, ["L2H0"], receiver, through), atol=1e-4)
    for sender in ("embed", "MLP0", "MLP1"):
        close(found.others[sender], nodes.path(task, [sender], receiver, through).mean())
    assert ("MLP2" in found.others) == (receiver == "logits")
    senders = ["MLP0", "L0H1", "L1H2"]
    some = circuits.patch_path(nodes.bridge, task, senders, receiver, positions=[5, -1], **options)
    close(some.per_example, nodes.path(task, senders, receiver, through, mask_of(5, -1)))


@pytest.mark.parametrize("through", [False, True])
@pytest.mark.parametrize("method, receiver", [("zero", "L2H1"), ("mean", "MLP2"), ("position_mean", "logits")])
@pytest.mark.parametrize(
    "nodes",
    [name if name in ("parallel", "both norms") else pytest.param(name, marks=pytest.mark.slow) for name in MODELS],
    indirect=True,
)
def test_a_path_takes_a_method(nodes, task, method, receiver, through):
    options = dict(into="v", through_mlps=through, method=method)
    # The prompts agree at position 0, where resampling would change nothing.
    for senders, positions in ((["L0H1", "MLP0", "L1H2"], None), (["embed", "L1H0"], [0, 5, -1])):
        found = circuits.patch_path(nodes.bridge, task, senders, receiver, positions=positions, **options)
        mask = mask_of(*positions) if positions else True
        close(found.per_example, nodes.path(task, senders, receiver, through, mask, method))


@pytest.mark.parametrize("method", ["zero", "mean", "position_mean"])
def test_a_sweep_of_senders_takes_a_method(task, method):
    nodes = nodes_of("both norms")
    swapped = Task(task.corrupt, task.clean, task.positions, task.answers, task.wrong_answers)
    found = circuits.patch_senders(nodes.bridge, swapped, "L2H1", into="v", method=method, direction="denoise")
    effects = found.to_frame().set_index("head")["effect"]
    for sender in ("L1H3", "embed", "MLP1"):
        close(effects[sender], nodes.path(task, [sender], "L2H1", through=False, method=method).mean())
    assert found.method == found.provenance["options"]["method"] == method and method in repr(found)


def test_paths_by_different_methods_are_not_compared(llama, task):
    zero, resampled = (circuits.patch_path(llama, task, "L0H1", "L1H0", method=one) for one in ("zero", "resample"))
    assert zero.intervention == "zero ablation of the path from L0H1 into k of L1H0"
    resampled.provenance["options"].pop("method")  # As in a result that 0.1.0 stored.
    compared = circuits.compare(zero, resampled)
    assert list(compared.to_frame()["name"]) == ["clean prompts", "corrupt prompts"]
    assert "interventions differ" in " ".join(compared.notes)
    with pytest.raises(circuits.CircuitsError, match="differ in their method"):
        circuits.compare(*(circuits.patch_senders(llama, task, "L1H0", method=one) for one in ("zero", "resample")))


def test_an_unknown_method_is_refused(llama, task):
    for analysis in (partial(circuits.patch_path, senders="L0H1"), circuits.patch_senders):
        with pytest.raises(circuits.CircuitsError, match="method must be one of"):
            analysis(llama, task, receivers="L1H0", method="noise")


def test_the_tables_hold_the_mlps_and_the_embedding(llama, task):
    direct, senders = circuits.logit_attribution(llama, task), circuits.patch_senders(llama, task, "logits")
    close(direct.to_frame()["logits"].sum(), plain.metric(llama(task.clean), task).mean().item())
    for result, key in ((direct, "heads"), (senders, "effects")):
        content = result.to_dict()
        assert list(result.to_frame()["head"][11:]) == ["L2H3", "embed", "MLP0", "MLP1", "MLP2"]
        assert (len(content[key]), len(content["others"])) == (12, 4)
        highest = circuits.compare(result, result).to_frame().set_index("name").loc["highest effect of an MLP", "a"]
        assert highest == pytest.approx(max(result.others[f"MLP{layer}"] for layer in range(3)))


@pytest.mark.parametrize("through", [False, True])
def test_a_later_receiver_sees_an_earlier_ones_change(task, through):
    nodes = nodes_of("gpt2")
    changed = [*nodes.changed(task, ["L0H3"], through), nodes.giving("MLP1", task.clean)]
    streams = [[nodes.seen(task.clean, before, nodes.readers[at], hooks) for hooks in (changed, [])] for at in (1, 2)]
    live = [
        before(nodes.readers[at], lambda own, pair=pair: own + pair[0] - pair[1])
        for at, pair in zip((1, 2), streams, strict=True)
    ]
    blind = [before(nodes.readers[at], lambda _, pair=pair: pair[0]) for at, pair in zip((1, 2), streams, strict=True)]
    found = circuits.patch_path(nodes.bridge, task, "L0H3", ["MLP1", "MLP2"], through_mlps=through).per_example
    close(found, nodes.effect(task, task.clean, live))
    assert np.abs(found - nodes.effect(task, task.clean, blind)).max() > 1e-3


def test_a_later_head_sees_an_earlier_ones_change_through_mlps(task):
    nodes = Nodes(*MODELS["gpt2"])
    model, changed = nodes.bridge, nodes.changed(task, ["L0H3"], through=True)
    model.set_use_split_qkv_input(True)

    def adding(layer, head):
        change = nodes.seen(task.clean, before, nodes.blocks[layer], changed) - nodes.seen(
            task.clean, before, nodes.blocks[layer]
        )
        return (
            f"blocks.{layer}.hook_q_input",
            lambda own, hook: own + change[:, :, None] * (torch.arange(4) == head)[:, None],
        )

    expected = plain.effect(model, task, task.clean, [adding(1, 0), adding(2, 3)])
    close(
        circuits.patch_path(nodes.model, task, "L0H3", ["L1H0", "L2H3"], into="q", through_mlps=True).per_example,
        expected,
    )


def test_attribution_to_all_nodes_adds_up_to_the_logits(task):
    for model in (tiny("llama"), tiny("olmo2"), shrunk("GraniteForCausalLM"), shrunk("CohereForCausalLM")):
        found = circuits.logit_attribution(model, task)
        close(
            found.logits.sum() + sum(found.others.values()), plain.metric(model(task.clean).logits, task).mean().item()
        )
    nodes = nodes_of("multipliers")
    held = [*nodes.frozen(task.clean), nodes._at_its_scale(nodes.final, task.clean)]
    without = nodes.effect(task, task.clean, [*held, after(nodes.writers[1], lambda own: 0 * own)])
    close(circuits.logit_attribution(nodes.bridge, task).others["MLP1"], -without.mean())


@pytest.mark.parametrize("method", ["zero", "mean", "position_mean"])
def test_sweeps_take_a_method_and_positions(llama, task, method):
    z = plain.activation(llama, task.clean, plain.name("z", 1))
    fill = replacement(z, method)
    cells = mask_of(3, -2)[..., None, None] & (torch.arange(4) == 2)[:, None]

    def effect(share):
        return plain.effect(
            llama, task, task.corrupt, [(plain.name("z", 1), lambda own, hook: own.lerp(fill, share * cells))]
        )

    for positions in ([3, -2], [[3, 7], [3, 11], [11, 3]]):
        found = circuits.patch_heads(llama, task, top=12, method=method, positions=positions, memory_mb=1)
        close(found.per_example[1, 2], effect(1.0))
    assert found.estimates[1, 2] == pytest.approx((effect(0.05) - effect(-0.05)).mean() / 0.1, rel=0.02, abs=1e-4)


def test_an_mlp_is_named_as_one(llama, task):
    sweep = circuits.patch_heads(llama, task, site="mlp", positions=[-1])
    assert "MLP0@12" in repr(sweep) and "L0P" not in repr(sweep) and np.isfinite(sweep.effects[0]).sum() == 1
    senders = circuits.patch_senders(llama, task, "logits")
    assert [row["head"] for row in senders.to_dict()["others"]] == ["embed", "MLP0", "MLP1", "MLP2"]
    assert (
        senders.plot().layout.xaxis.ticktext[-2:] == ("MLP", "embed")
        and senders.plot().data[0].z[1][4] == senders.others["MLP1"]
    )


def test_the_commands(cli, worded, worded_model, tmp_path, loaded_once):
    pairs = tmp_path / "pairs"
    pairs.write_text("clean,corrupt,answer,wrong_answer\nA B to,A C to,\"['Mary', 'A']\",John said\n")
    task, shared = Task.from_prompts(worded_model, pairs), dict(positions=[2, -1], metric="prob_diff")
    for arguments, expected in (
        (
            ["ablate", "MLP0", "L1H0,L1H1", "--method", "zero"],
            circuits.ablate(worded_model, task, ["MLP0", "L1H0", "L1H1"], method="zero", **shared),
        ),
        (
            ["path", "--to", "L2H0", "--into", "v", "--through-mlps"],
            circuits.patch_senders(worded_model, task, "L2H0", into="v", through_mlps=True, **shared),
        ),
        (
            ["path", "--from", "embed", "--to", "logits"],
            circuits.patch_path(worded_model, task, "embed", "logits", **shared),
        ),
        (
            ["path", "--from", "L0H0", "--to", "MLP1", "--method", "zero"],
            circuits.patch_path(worded_model, task, "L0H0", "MLP1", method="zero", **shared),
        ),
        (["patch", "--method", "mean"], circuits.patch_heads(worded_model, task, method="mean", **shared)),
    ):
        command = [arguments[0], worded, pairs, *arguments[1:], "--positions", "2,-1", "--metric", "prob_diff"]
        assert cli.json(*command) == expected.to_dict()
        assert "answers ' Mary', ' A' wrong_answer John| said" in cli.text(*command, "--plot", tmp_path / "plot.html")
    cli.text("path", worded, pairs, "--to", "logits", "--csv", tmp_path / "paths.csv")
    assert (tmp_path / "paths.csv").read_text().count("MLP2,") == 1


def test_attention_takes_a_task_and_long_prompts(task):
    reference = Reference(tiny("llama", max_position_embeddings=400))
    found, expected = circuits.attention(reference.model, "L1H2", task), reference.patterns(task.clean)[1][:, 2]
    assert_allclose(found.per_example["L1H2"][0], expected[0, :9, :9], atol=1e-5)
    assert_allclose(found.patterns["L1H2"], expected[1:, :13, :13].mean(0), atol=1e-5)
    assert "2 of 3 prompts" in repr(found) and "2 of 3 prompts" in found.plot().layout.title.subtitle.text
    tokens = torch.arange(400)[None] % 96
    assert_allclose(
        circuits.attention(reference.model, "L1H2", tokens).patterns["L1H2"],
        reference.patterns(tokens)[1][0, 2],
        atol=1e-5,
    )
    with pytest.raises(circuits.CircuitsError, match="past the model's context of 400"):
        circuits.attention(reference.model, "L1H2", [1] * 401)
