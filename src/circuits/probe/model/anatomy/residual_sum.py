"""Whether a model's residual stream is a sum of its layers' outputs, and by which constants they are multiplied.

Path patching, direct logit attribution and weight folding all assume such a sum. Some models scale the terms (Granite
multiplies every output by a constant), and some have no such sum (a block may normalise the stream itself). So it is
measured, on a short input:

1. Record one run.
2. Run four copies of that input. Every block starts from the recorded stream, with its branches (attention, MLP, norms)
   frozen. Three of the copies get a random perturbation: in the block's input, its attention's output, or its MLP's.
3. Each perturbation must reach the block's output as a multiple of itself. That multiple is the constant.

A site is the name of an activation with a layer, such as `("resid", 3)`; "resid" is TransformerLens's `resid_pre`,
"ln1_out" is attention's input, "mlp_in" is `resid_mid`, and "mlp" is `mlp_out`. `adapter.sites(*names)` lists the sites
of those names in every layer that has them.
"""

from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from math import isnan, prod
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn

from circuits.probe.model.bridge import capabilities
from circuits.probe.model.bridge.adapter import Activations, Adapter, Site
from circuits.probe.model.pytorch import user_hooks
from circuits.probe.model.pytorch.temporary_hooks import Hook, output_hook

NOT_ADDITIVE = (
    "its residual stream is not a plain sum of its layers' outputs (a block normalises or rescales it, or a hook "
    "edits it)"
)
_PERTURBED_COPY = {"resid": 1, "attn_out": 2, "mlp": 3}  # The copy of the input that is perturbed at each site.
_COPIES = 1 + len(_PERTURBED_COPY)  # Copy 0 is not perturbed.

# (from, to, layer): two places in a layer, of which the second should hold a multiple of the first. A place is a site's
# name or one of these: "ln1", "ln_final" and "W_O" (what that module gives when called on its recorded input),
# "next_block" (the next block's input) and "unembed_in". A step's factor is that multiple, and is missing if none fits.
Step = tuple[str, str, int]


@dataclass(frozen=True)
class Multipliers:
    """The constants by which a model scales its residual stream and its layers' outputs. Most are 1 in most models.

    Attributes:
        skip_connection: By layer, from the block's input to its output.
        attention_read: By layer, from the output of the norm before attention to attention's input.
        written: By ("z", layer) or ("mlp", layer), from the output of attention or of the MLP to the block's output.
            An MLP is missing if no multiple of its output is added.
        mlp_read: By ("resid", layer) or ("z", layer), from the block's input or attention's output to the MLP's input.
            The "z" entry is 0 if the MLP runs in parallel with attention. Both are missing if it reads no such sum.
        shared_norm_layers: The layers whose MLP shares attention's norm, so that "mlp_in" is already normalised.
        final: From the final norm's output to the unembedding's input. None if more than a constant lies between.
    """

    skip_connection: list[float]
    attention_read: dict[int, float]
    written: dict[Site, float]
    mlp_read: dict[Site, float]
    shared_norm_layers: set[int]
    final: float | None

    def mlp_is_parallel(self, layer: int) -> bool:
        """Say whether a layer's MLP runs beside its heads, and so does not read them."""
        return ("z", layer) in self.written and self.mlp_read.get(("z", layer)) == 0

    def between(self, sender: Site, receiver: Site | None = None) -> float:
        """Return the product of the constants on the direct path from a sender to a receiver.

        The sender is at "z", "mlp" or "resid". The receiver is at "resid" or "mlp_in"; by default it is the final norm.
        """
        sender_name, sender_layer = sender
        receiver_name, receiver_layer = ("resid", len(self.skip_connection)) if receiver is None else receiver
        if receiver_name == "mlp_in" and sender == ("z", receiver_layer):
            return self.mlp_read[sender]
        if sender_name == "resid":
            multiplier: float = prod(self.skip_connection[sender_layer:receiver_layer], start=1.0)
        else:
            multiplier = self.written[sender] * prod(self.skip_connection[sender_layer + 1 : receiver_layer])
        if receiver_name == "mlp_in":
            multiplier *= self.mlp_read["resid", receiver_layer]
        return multiplier


@capabilities.once_per_call
def measure_multipliers(adapter: Adapter) -> Multipliers | None:
    """Measure the constants. Return None if the stream is no such sum, or if a user's hook rescales it."""
    measured = _measure(adapter)
    if measured is None or not adapter.has_user_hooks:
        return measured
    with user_hooks.suspended(adapter.bridge):
        without_hooks = _measure(adapter)
    if without_hooks is None:
        return None

    def as_column(constants: Multipliers) -> Float[Tensor, "constant 1"]:
        of_heads = [constants.written[site] for site in adapter.sites("z")]
        final = 0 if constants.final is None else constants.final
        return torch.tensor([*constants.skip_connection, *of_heads, final])[:, None]

    return measured if capabilities.outputs_agree(adapter, as_column(without_hooks), as_column(measured)) else None


def why_not_additive(adapter: Adapter) -> str | None:
    """Say that the residual stream is not a sum of the layers' outputs, or return None if it is one."""
    return NOT_ADDITIVE if measure_multipliers(adapter) is None else None


def multipliers(adapter: Adapter) -> Multipliers:
    """Return the constants of a model that has passed `why_not_additive`."""
    measured = measure_multipliers(adapter)
    assert measured is not None, "call why_not_additive first"
    return measured


def _measure(adapter: Adapter) -> Multipliers | None:
    layers = range(adapter.n_layers)
    attention_layers = [layer for _, layer in adapter.sites("z")]
    required_sites = adapter.sites("resid", "resid_post", "ln1_out", "z", "attn_out")
    # Every layer must have the first two of these sites, and every layer with attention the other three as well.
    if len(required_sites) < 2 * adapter.n_layers + 3 * len(attention_layers):
        return None
    # `record` is empty until the hooks have run.
    record, hooks = adapter.recording(required_sites + adapter.sites("mlp_in", "mlp"))
    unembed_in = adapter.final_stream(capabilities.sample_tokens(adapter), hooks)
    factors = _fit_factors(adapter, _perturbation_pairs(adapter, record) | _recorded_pairs(adapter, record, unembed_in))

    # Nothing may act between one block and the next, nor between W_O (with its norm) and attention's output.
    identity_steps = [("resid_post", "next_block", layer) for layer in layers]
    identity_steps += [("W_O", "attn_out", layer) for layer in attention_layers]
    if any(factors.get(step) != 1 for step in identity_steps):
        return None
    skip_connection = [factors.get(("resid", "resid_post", layer), 0) for layer in layers]
    attention_read = {layer: factors.get(("ln1", "ln1_out", layer), 0) for layer in attention_layers}
    written = {("z", layer): factors.get(("attn_out", "resid_post", layer), 0) for layer in attention_layers}
    if 0 in (*skip_connection, *attention_read.values(), *written.values()):
        return None
    for _, layer in adapter.sites("mlp"):
        if factors.get(("mlp", "resid_post", layer), 0) != 0:
            written["mlp", layer] = factors["mlp", "resid_post", layer]
    mlp_read, shared_norm_layers = _mlp_inputs(adapter, factors)
    final = factors.get(("ln_final", "unembed_in", layers[-1]))
    return Multipliers(
        skip_connection, attention_read, written, mlp_read, shared_norm_layers, None if final == 0 else final
    )


def _mlp_inputs(adapter: Adapter, factors: dict[Step, float]) -> tuple[dict[Site, float], set[int]]:
    """Work out `Multipliers.mlp_read` and `Multipliers.shared_norm_layers`."""
    mlp_read: dict[Site, float] = {}
    shared_norm_layers = set()
    for _, layer in adapter.sites("mlp"):
        from_resid = factors.get(("resid", "mlp_in", layer))
        has_attention = "z" in adapter.layers[layer].layouts
        from_attention = factors.get(("attn_out", "mlp_in", layer)) if has_attention else 0.0
        # The norms were frozen, so no perturbation reached an MLP that reads the output of attention's norm.
        if from_resid == 0 and factors.get(("ln1", "mlp_in", layer)) == 1:
            from_resid = 1.0
            shared_norm_layers.add(layer)
        # A block may have experts as well as an MLP. They add to "mlp", but do not read the stream at "mlp_in".
        has_experts = hasattr(adapter.blocks[layer].original_component, "experts")
        if from_resid is not None and from_resid != 0 and from_attention is not None and not has_experts:
            mlp_read["resid", layer] = from_resid
            mlp_read["z", layer] = from_attention
    return mlp_read, shared_norm_layers


def _recorded_pairs(adapter: Adapter, record: Activations, unembed_in: Tensor) -> dict[Step, tuple[Tensor, Tensor]]:
    """Return the values before and after each step that an ordinary run shows."""
    last_layer = adapter.n_layers - 1
    ln_final = adapter.call_module(adapter.norm("final"), record["resid_post", last_layer])
    pairs = {("ln_final", "unembed_in", last_layer): (ln_final, unembed_in)}
    for layer in range(adapter.n_layers):
        ln1 = adapter.call_module(adapter.norm("pre", layer), record["resid", layer])
        for name in ("ln1_out", "mlp_in"):
            if (name, layer) in record:
                pairs["ln1", name, layer] = ln1, record[name, layer]
        resid_post = record["resid_post", layer]
        pairs["resid_post", "next_block", layer] = resid_post, record.get(("resid", layer + 1), resid_post)
    for _, layer in adapter.sites("z"):
        pairs["W_O", "attn_out", layer] = adapter.attn_out(layer, record["z", layer]), record["attn_out", layer]
    return pairs


def _perturbation_pairs(adapter: Adapter, record: Activations) -> dict[Step, tuple[Tensor, Tensor]]:
    """Return each perturbation with the change that it makes to its block's output, and to the MLP's input."""
    perturbations, outputs = _run_perturbed(adapter, record)
    pairs = {}
    for (perturbed_name, layer), perturbation in perturbations.items():
        for output_name in ("resid_post", "mlp_in"):
            if (output_name, layer) in outputs:
                copies = outputs[output_name, layer].float()
                change = copies[_PERTURBED_COPY[perturbed_name]] - copies[0]
                pairs[perturbed_name, output_name, layer] = perturbation, change
    return pairs


def _run_perturbed(adapter: Adapter, record: Activations) -> tuple[Activations, Activations]:
    """Run the copies with frozen branches. Return the perturbations, and all copies' "mlp_in" and "resid_post"."""
    tokens = capabilities.sample_tokens(adapter)
    noise = torch.randn(tokens.shape[1], adapter.d_model, generator=torch.Generator().manual_seed(0)).to(adapter.device)
    perturbations = {}

    def perturb(site: Site, _activation: Tensor) -> Tensor:
        """Give every copy the recorded value, and add to one of them noise that is as large as the stream."""
        name, layer = site
        streams = record["resid", layer], record["resid_post", layer]
        rms = torch.stack([stream.float().square().mean().sqrt() for stream in streams]).max()
        copies = record[site].repeat(_COPIES, 1, 1)
        copies[_PERTURBED_COPY[name]] += (rms.where(rms > 0, 1) * noise).to(copies)
        perturbations[site] = copies[_PERTURBED_COPY[name]].float() - copies[0].float()  # As it was rounded.
        return copies

    def freeze(output: Any) -> Any:
        """Give every copy the output of copy 0, if that output has the size of the residual stream."""
        if isinstance(output, tuple):
            return (freeze(output[0]), *output[1:])
        if not isinstance(output, Tensor) or output.numel() != _COPIES * noise.numel():
            return output
        return output.reshape(_COPIES, -1)[:1].repeat(_COPIES, 1).view(output.shape)

    outputs, recorders = adapter.recording(adapter.sites("mlp_in", "resid_post"))
    hooks: list[tuple[Site, Hook]] = [(site, partial(perturb, site)) for site in adapter.sites(*_PERTURBED_COPY)]
    # Some blocks add the residual stream inside their attention or MLP module. So those two are not frozen at the
    # module's output: `perturb` freezes them at their hook points.
    hook_points = {adapter.hook_point(*site) for site in adapter.sites("z", "attn_out", "mlp")}
    with ExitStack() as stack:
        for block in adapter.blocks:
            for branch in block.original_component.children():
                if hook_points.isdisjoint(branch.modules()) and not isinstance(branch, nn.Dropout | nn.Identity):
                    stack.enter_context(output_hook(branch, freeze))
        adapter.run(tokens.repeat(_COPIES, 1), hooks + recorders)
    return perturbations, outputs


def _fit_factors(adapter: Adapter, pairs: dict[Step, tuple[Tensor, Tensor]]) -> dict[Step, float]:
    """Return the factor of each step that has one. They are fetched together, to wait for the device only once."""
    on_device = {}
    for step, (before, after) in pairs.items():
        if before.shape == after.shape:
            on_device[step] = _fit_factor(adapter, before.float(), after.float())
    factors = torch.stack(list(on_device.values())).tolist()
    return {step: factor for step, factor in zip(on_device, factors, strict=True) if not isnan(factor)}


def _fit_factor(adapter: Adapter, before: Tensor, after: Tensor) -> Float[Tensor, ""]:
    """Return c such that `after` = c · `before`, or NaN. Exactly 1, and then exactly 0, is preferred to a fitted c."""
    least_squares = (after * before).sum() / before.square().sum()
    factor = torch.full_like(least_squares, torch.nan)
    for candidate in (least_squares, torch.zeros_like(least_squares), torch.ones_like(least_squares)):
        fits = capabilities.vectors_agree(adapter, after, candidate * before).all()
        factor = candidate.where(fits, factor)
    return factor
