"""Gates on a transformers model in plain torch, one receiver at a time. It uses neither our code nor a bridge.

A receiver's input is a whole run's stream with that receiver's gated sum in it. Each head of a layer gets a copy of the
batch, so this is for tiny models.
"""

import torch
from reference import after, before, first, remembered


class Gated:
    def __init__(self, reference, clean, corrupt, method="resample"):
        """Other methods are for prompts of one length, and for models that do not scale their stream."""
        self.reference, self.corrupt, self.measured = reference, corrupt, {}
        self.held = reference.frozen(corrupt)
        self.streams = [self.entering(corrupt, layer) for layer in range(len(reference.blocks))]
        self.embed = self.entering(clean, 0) - self.entering(corrupt, 0)
        self.when_closed = {} if method == "resample" else self.baselines_less_writes(method)

    def baselines_less_writes(self, method):
        """For each sender, what a closed edge carries, less what the sender writes in the corrupt run."""
        writes, at_zero = {"embed": self.entering(self.corrupt, 0)}, {}
        for layer in range(len(self.reference.blocks)):
            z = self.reference.z(self.corrupt, layer)
            heads = self.writes(layer, z)[1]
            writes |= {f"L{layer}H{head}": write for head, write in enumerate(heads)}
            at_zero |= {f"L{layer}H{head}": bias for head, bias in enumerate(self.writes(layer, 0 * z)[1])}
            writes[f"MLP{layer}"] = self.leaving(layer) - self.entering(self.corrupt, layer) - sum(heads)
        if method == "zero":
            return {name: at_zero.get(name, 0) - write for name, write in writes.items()}
        axes = {"mean": (0, 1), "position_mean": 0}[method]
        return {name: write.mean(axes, keepdim=True) - write for name, write in writes.items()}

    def carried(self, gate, changes, receiver, into):
        """What these senders' edges into one input carry, less what they do in the corrupt run."""
        gates = {name: gate(name, receiver, into) for name in changes}
        return sum(gates[name] * changes[name] + (1 - gates[name]) * self.when_closed.get(name, 0) for name in changes)

    def entering(self, tokens, layer, hooks=()):
        return self.reference.seen(tokens, before, self.reference.blocks[layer], hooks)

    def leaving(self, layer, hooks=()):
        return self.reference.seen(self.corrupt, after, self.reference.blocks[layer], hooks)

    @remembered
    def passed_on(self, layer, place, module):
        """The factor by which a change there reaches the layer's output, with every node held."""
        return self.leaving(layer, [*self.held, place(module, lambda value: value + 1)]) - self.leaving(layer)

    def reading(self, layer, streams):
        """The hook that gives a layer these streams, one for each copy of the batch."""
        return before(self.reference.blocks[layer], lambda _: torch.cat(streams))

    def z_from(self, layer, streams):
        """`streams[into][head]` is what a head reads."""
        reference, n_heads = self.reference, self.reference.heads[layer]
        copies, fed = self.corrupt.repeat(n_heads, 1), [self.reading(layer, streams["q"])]
        for into in "kv":
            for module, mask in reference.columns(layer)[into].items():
                if mask.any():
                    made = reference.seen(copies, after, module, [self.reading(layer, streams[into])])
                    fed.append(after(module, lambda value, made=made, mask=mask: made.where(mask, value)))
        by_copy = reference.z(copies, layer, fed).chunk(n_heads)
        return torch.stack([z[:, :, head] for head, z in enumerate(by_copy)], dim=2)

    def logits(self, gate):
        """`gate(sender, receiver, into)` is a number or [example, pos, 1], and nodes are named as in the library."""
        reference, tokens, last = self.reference, self.corrupt, len(self.reference.blocks) - 1
        changes = {"embed": self.embed}  # Each as it stands at the input of the current layer.

        def stream(layer, receiver, into):
            return self.streams[layer] + self.carried(gate, changes, receiver, into)

        for layer, block in enumerate(reference.blocks):
            heads, mlp = {}, [self.reading(layer, [stream(layer, f"MLP{layer}", "in")])]
            if layer in reference.heads:
                names = [f"L{layer}H{head}" for head in range(reference.heads[layer])]
                z = self.z_from(layer, {into: [stream(layer, name, into) for name in names] for into in "qkv"})
                (writer, now), (_, were) = self.writes(layer, z), self.writes(layer, reference.z(tokens, layer))
                written = {name: new - old for name, new, old in zip(names, now, were, strict=True)}
                heads = {name: self.passed_on(layer, after, writer) * change for name, change in written.items()}
                to_mlp = reference.seen(tokens, after, writer) + self.carried(gate, written, f"MLP{layer}", "in")
                mlp.append(after(writer, lambda _, to_mlp=to_mlp: to_mlp.clone()))
            of_mlp = self.leaving(layer, mlp) - self.leaving(layer, [*self.held, *mlp])
            changes = {name: self.passed_on(layer, before, block) * change for name, change in changes.items()}
            changes |= heads | {f"MLP{layer}": of_mlp}
        final = self.leaving(last) + self.carried(gate, changes, "logits", "in")
        ending = after(reference.blocks[last], lambda own: (final, *own[1:]) if isinstance(own, tuple) else final)
        return reference.logits(tokens, [ending])

    def writes(self, layer, z):
        """The module that gives the attention's write, and each head's part of that. A norm after the attention
        divides every part by what it divides their sum by."""
        reference, output = self.reference, self.reference.output[layer]
        with torch.no_grad():
            bias, whole = output(0 * z.flatten(2)), output(z.flatten(2))
            alone = torch.eye(z.shape[2])[..., None]
            parts = [output((z * mask).flatten(2)) - bias * (1 - 1 / z.shape[2]) for mask in alone]
            given = reference.seen(self.corrupt, after, output)
            for norm in (one for one in reference.blocks[layer].children() if "Norm" in type(one).__name__):
                if torch.equal(first(reference.seen(self.corrupt, before, norm)), given):
                    eps = getattr(norm, "variance_epsilon", None) or norm.eps
                    sizes = [(x.square().mean(-1, keepdim=True) + eps).sqrt() for x in (whole, *parts)]
                    return norm, [norm(part) * size / sizes[0] for part, size in zip(parts, sizes[1:], strict=True)]
        return output, parts
