from dataclasses import replace

import numpy as np
import plain
import pytest
import torch
from families import tiny
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from transformer_lens import patching

import circuits
from circuits import CircuitsError, Task

pytestmark = pytest.mark.filterwarnings("ignore::circuits.CircuitsWarning")


def test_the_sweep_is_transformerlenss(llama, task):
    with torch.no_grad():
        _, cache = llama.run_with_cache(task.clean)
        theirs = patching.get_act_patch_attn_head_out_all_pos(
            llama, task.corrupt, cache, lambda logits: plain.metric(logits, task).mean()
        )
    ours = circuits.patch_heads(llama, task)
    assert_allclose(ours.effects + ours.corrupt.mean(), theirs, atol=1e-4)


@pytest.mark.parametrize("into", "qkv")
def test_a_path_is_what_the_librarys_split_inputs_give(task, into):
    model = circuits.load(tiny("gpt2"))
    ours = circuits.patch_path(model, task, ["L0H1", "L0H2"], ["L1H0", "L2H3"], into=into).per_example
    clean, corrupt = (plain.activation(model, tokens, plain.name("z", 0)) for tokens in (task.clean, task.corrupt))
    change = torch.einsum("bphd,hdm->bpm", (corrupt - clean)[:, :, 1:3], model.W_O[0, 1:3])
    model.set_use_split_qkv_input(True)
    hooks = [
        (
            f"blocks.{layer}.hook_{into}_input",
            lambda value, hook, head=head: value + change[:, :, None] * (torch.arange(4) == head)[:, None],
        )
        for layer, head in ((1, 0), (2, 3))
    ]
    assert_allclose(ours, plain.effect(model, task, task.clean, hooks), atol=1e-4)


@given(st.integers(0, 999), st.integers(2, 12), st.sampled_from(["z", "k", "resid"]))
def test_any_task_on_a_native_model(seed, length, site):
    model, generator = circuits.handbuilt.induction_model(6, 12, sharpness=2.0), torch.Generator().manual_seed(seed)
    clean, corrupt = torch.randint(6, (2, 3, length), generator=generator)
    corrupt = clean.where(torch.rand(3, length, generator=generator) < 0.7, corrupt)
    task = Task(clean, corrupt, torch.randint(length, (3, 2), generator=generator), clean[:, :2])
    assert_allclose(circuits.patch_heads(model, task, site=site).per_example, plain.sweep(model, task, site), atol=1e-4)


@pytest.mark.parametrize("method", ["zero", "mean", "resample"])
@pytest.mark.parametrize("direction", ["noise", "denoise"])
def test_ablation_of_a_set(llama, task, method, direction):
    base, other = (task.clean, task.corrupt) if direction == "noise" else (task.corrupt, task.clean)
    hooks = []
    for layer, heads in ((0, [1]), (2, [0, 3])):
        z = plain.activation(llama, other, plain.name("z", layer))
        mean = torch.cat([z[0, :9], z[1, :13], z[2, :13]]).mean(0).expand_as(z)
        hooks.append(
            (
                plain.name("z", layer),
                plain.setter(plain.column(heads), {"zero": 0 * z, "mean": mean, "resample": z}[method]),
            )
        )
    found = circuits.ablate(llama, task, ["L0H1", "2.0", (2, 3)], method=method, direction=direction, memory_mb=1)
    assert_allclose(found.per_example, plain.effect(llama, task, base, hooks), atol=1e-4)


def test_patching_a_run_with_itself_does_nothing_and_warns(llama, task):
    with pytest.warns(circuits.CircuitsWarning, match="hardly differ"):
        sweep = circuits.patch_heads(llama, replace(task, corrupt=task.clean))
    assert np.abs(sweep.effects).max() < 1e-5 and np.isnan(sweep.recovered).all()


def test_patching_the_whole_difference_gives_the_other_run(llama, task):
    corrupt = task.clean.clone()
    corrupt[:, 2] += 1
    sweep = circuits.patch_heads(llama, replace(task, corrupt=corrupt), site="resid")
    assert_allclose(sweep.corrupt + sweep.per_example[0, 2], sweep.clean, atol=1e-5)
    assert sweep.recovered[0, 2] == pytest.approx(1, abs=1e-3)


def test_metrics(llama, task):
    with torch.no_grad():
        clean, corrupt = (plain.at_positions(llama(tokens), task) for tokens in (task.clean, task.corrupt))
    task = replace(task, answers=clean.argmax(-1))
    kl = torch.nn.functional.kl_div(corrupt.log_softmax(-1), clean.softmax(-1), reduction="none").sum(-1).mean(-1)
    for metric, direction, expected in (
        ("kl", "denoise", kl),
        ("kl", "noise", kl),
        ("accuracy", "noise", (corrupt.argmax(-1) == task.answers).float().mean(-1)),
        (lambda logits, part: logits[:, 0, 5], "noise", corrupt[:, 0, 5]),
    ):
        assert_allclose(
            circuits.ablate(llama, task, "L1H1", metric=metric, direction=direction).corrupt, expected, atol=1e-5
        )


def test_top_measures_only_the_most_promising(llama, task):
    exact, screened = circuits.patch_heads(llama, task), circuits.patch_heads(llama, task, top=4)
    measured, promise = ~np.isnan(screened.effects), 0
    for tokens in (task.clean, task.corrupt):
        zs, names = [], [plain.name("z", layer) for layer in range(3)]
        logits = llama.run_with_hooks(
            tokens, fwd_hooks=[(name, lambda z, hook, zs=zs: zs.append(z.clone()) or zs[-1]) for name in names]
        )
        changes = [plain.activation(llama, task.clean, at) - plain.activation(llama, task.corrupt, at) for at in names]
        terms = (torch.stack(torch.autograd.grad(plain.metric(logits, task).sum(), zs)) * torch.stack(changes)).sum(-1)
        promise += (terms.sum((1, 2)).abs() + terms.abs().sum((1, 2))).numpy()
    assert measured.sum() == 4 and promise[measured].min() >= promise[~measured].max()
    assert_allclose(screened.effects[measured], exact.effects[measured], atol=1e-5)
    assert sum(row["effect"] is None for row in screened.to_dict()["effects"]) == 8


def test_grouped_keys_are_swept_and_labelled_as_groups(llama, task):
    queries, keys = (circuits.patch_heads(llama, task, site=site) for site in "qk")
    assert (queries.effects.shape, keys.effects.shape, keys.axis) == ((3, 4), (3, 2), "group")
    assert list(keys.to_frame()["head"][:3]) == ["L0G0", "L0G1", "L1G0"]


def state(model):
    modules = [*model.modules(), *model.original_model.modules()]
    flags = ("forward", "use_native_layernorm_autograd", "training")
    return [
        (list(m._forward_hooks), list(m._forward_pre_hooks), [vars(m).get(flag) for flag in flags]) for m in modules
    ]


@pytest.mark.parametrize("failure", [KeyboardInterrupt, RuntimeError])
@pytest.mark.parametrize("with_hook", [False, True])
def test_a_failure_in_mid_pass_leaves_the_model_as_it_was(task, failure, with_hook, monkeypatch):
    model = circuits.load(tiny("gpt2"))
    if with_hook:
        model.add_hook("blocks.0.hook_mlp_out", lambda value, hook: value * 0.5)
        model.set_use_attn_result(True)
    logits, before = model(task.clean), state(model)
    circuits.patch_senders(model, task, "L2H0")
    calls, softmax = [], torch.nn.functional.softmax

    def failing(*arguments, **options):
        calls.append(1)
        if len(calls) == 11:
            raise failure
        return softmax(*arguments, **options)

    with monkeypatch.context() as patch, pytest.raises(failure):
        patch.setattr(torch.nn.functional, "softmax", failing)
        circuits.patch_senders(model, task, "L2H0")
    assert state(model) == before and model.cfg.use_attn_result == with_hook
    assert torch.equal(model(task.clean), logits)


def test_the_callers_hooks_take_part(task):
    model = circuits.load(tiny("llama"))
    model.add_perma_hook(
        "blocks.1.hook_resid_pre",
        lambda value, hook: value + value.roll(1, 1) * (torch.arange(value.shape[1]) > 0)[:, None],
    )
    assert_allclose(circuits.patch_heads(model, task).per_example, plain.sweep(model, task), atol=1e-4)


def test_a_hook_that_never_fires_is_an_error(task):
    model = circuits.load(tiny("gpt2"))
    vars(model.blocks[1].mlp)["forward"] = lambda x: x
    with pytest.raises(CircuitsError, match="'mlp' in layer 1 .* never fired"):
        circuits.patch_heads(model, task, site="mlp")


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
@pytest.mark.parametrize("frozen", [True, False])
def test_gradients_work_in_any_mode_and_leave_nothing(llama, task, mode, frozen):
    model = circuits.load(tiny("llama")).requires_grad_(not frozen)
    with mode():
        found = circuits.patch_heads(model, replace(task), top=2)
    assert_allclose(found.estimates, circuits.patch_heads(llama, task, top=2).estimates, atol=1e-6)
    assert isinstance(found.effects, np.ndarray) and all(p.grad is None for p in model.parameters())


@pytest.mark.parametrize(
    "changes, message",
    [
        (dict(corrupt=torch.ones(3, 13, dtype=int)), "clean has 14 tokens and corrupt 13"),
        (dict(positions=[3, 14]), "inside the prompts"),
        (dict(answers=[[1], [2], [3]]), r"answers must have shape \[example, n\] = \[3, 2\]"),
        (dict(answers=torch.full((3, 2), 96)), "outside the model's vocabulary"),
        (dict(clean=torch.ones(3, 14)), "whole numbers"),
        (dict(clean=[[1, 2], [3]]), "rows of one length"),
        (dict(clean=["a prompt"]), "from_prompts"),
    ],
)
def test_bad_tasks(llama, task, changes, message):
    with pytest.raises(CircuitsError, match=message):
        circuits.patch_heads(llama, replace(task, **changes))


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda m, t: circuits.patch_heads(m, t, "up"), "direction must be"),
        (lambda m, t: circuits.patch_heads(m, t, top=0), "top must be"),
        (lambda m, t: circuits.patch_heads(m, t, top=2, metric="accuracy"), "no gradient"),
        (lambda m, t: circuits.patch_heads(m, t, "noise", top=2, metric="kl"), "no gradient"),
        (lambda m, t: circuits.patch_heads(m, t, metric=lambda logits, part: logits.mean()), r"tensor \[example\]"),
        (lambda m, t: circuits.patch_heads(m, replace(t, wrong_answers=None), metric="logit_diff"), "needs wrong"),
        (lambda m, t: circuits.ablate(m, t, "MLP3"), "has no MLP3"),
        (lambda m, t: circuits.ablate(m, t, "logits"), "can only receive"),
        (lambda m, t: circuits.patch_senders(m, t, "embed"), "can only send"),
        (lambda m, t: circuits.patch_path(m, t, "MLP1", "L1H1"), "no such path"),
        (lambda m, t: circuits.ablate(m, t, "L0H0", positions=[14]), "outside the prompt of row 0"),
        (lambda m, t: circuits.ablate(m, t, "L0H0", positions=-10), "outside the prompt of row 0"),
        (lambda m, t: circuits.ablate(m, t, "L0H0", positions=[[1], [2]]), "positions must have shape"),
        (lambda m, t: circuits.ablate(m, t, "L0H0", positions="S2"), "no position named 'S2'"),
        (lambda m, t: circuits.ablate(m, t, "L3H0"), "no head L3H0"),
        (lambda m, t: circuits.patch_path(m, t, "L1H0", "L1H1"), "no such path"),
    ],
)
def test_bad_requests(llama, task, call, message):
    with pytest.raises(CircuitsError, match=message):
        call(llama, task)
