"""The tables of tokens from a transformers model's own modules, with plain torch hooks."""

import itertools

import torch
from reference import after, before

SMALL = 1 / 8  # Queries and keys are shrunk by this, so that neither a soft cap nor the softmax saturates.


def linear_part(norm, x):
    centred = x - ("RMS" not in type(norm).__name__) * x.mean(-1, keepdim=True)
    return (norm.forward(1024 * x) - norm.forward(0 * x)) * centred.square().mean(-1, keepdim=True).sqrt()


def scale(norm, x):
    """What a norm divides by."""
    divided = norm.forward(x) - norm.forward(0 * x)
    return linear_part(norm, x).norm(dim=-1, keepdim=True) / divided.norm(dim=-1, keepdim=True)


class PlainTables:
    """With `to_scale=False`, each table is right only up to one factor, but no layout of activations is assumed."""

    def __init__(self, reference, vocabulary, to_scale=True):
        self.reference, self.vocabulary, self.to_scale = reference, list(vocabulary), to_scale
        self.pairs = torch.tensor([[0, token] for token in self.vocabulary])

    def norms(self, module):
        called = []
        every = [one for one in module.modules() if "Norm" in type(one).__name__ and not list(one.children())]
        self.reference.logits(self.pairs[:1], [after(one, lambda _, one=one: called.append(one)) for one in every])
        return called

    def input_of(self, module):
        return self.reference.seen(self.pairs, before, module)

    def norm_of(self, layer, activation):
        matching = [one for one in self.norms(self.reference.blocks[layer]) if self.input_of(one).equal(activation)]
        return matching[0] if matching else None

    def typical_scale(self, norm):
        if norm is None or not self.to_scale:
            return 1
        return scale(norm, self.input_of(norm))[:, -1].median(0).values

    def embedded(self, layer):
        """Every token's effective embedding, and what the layer's first norm divides it by."""
        stream = self.input_of(self.reference.blocks[min(layer, 1)])[:, -1]
        stream = stream - stream.mean(0)
        norm = self.norm_of(layer, self.input_of(self.reference.blocks[layer]))
        return stream, torch.ones(len(stream), 1) if norm is None else scale(norm, stream)

    def read(self, layer, tokens):
        stream, scales = self.embedded(layer)
        return (stream / scales)[[self.vocabulary.index(token) for token in tokens]]

    def written(self, layer, head, tokens):
        maps = self.reference.maps(layer, head)
        post_norm = self.norm_of(layer, self.reference.seen(self.pairs, after, self.reference.output[layer]))
        return self.read(layer, tokens) @ maps["v"] @ maps["o"] / self.typical_scale(post_norm)

    @torch.no_grad()
    def ov(self, layer, head, tokens):
        final_norm, unembed = self.norms(self.reference.model)[-1], self.reference.model.get_output_embeddings()
        stream = linear_part(final_norm, self.written(layer, head, tokens)) / self.typical_scale(final_norm)
        logits = stream @ unembed.weight.T
        return (logits - logits.mean(1, keepdim=True))[:, tokens].numpy()

    @torch.no_grad()
    def qk(self, layer, head, through, tokens, distance):
        """Put each query and key into the block's input, `distance` apart, and read the score off the attention."""
        queries = keys = self.read(layer, tokens)
        if through is not None:
            keys = self.written(*through, tokens) / self.embedded(layer)[1].median()
        block = self.reference.blocks[layer]
        block_input = self.input_of(block)
        hooks = []
        for norm in self.norms(block):
            divisor = 1 if self.input_of(norm).equal(block_input) else self.typical_scale(norm)
            hooks.append(
                lambda norm=norm, divisor=divisor: norm.register_forward_hook(
                    lambda _, inputs, __: linear_part(norm, inputs[0]) / divisor
                )
            )
        sizes = SMALL / queries.square().mean().sqrt(), SMALL / keys.square().mean().sqrt()
        queries, keys = (torch.cat([size * one, 0 * one[:1]]) for size, one in zip(sizes, (queries, keys), strict=True))
        stream = torch.zeros(len(queries) * len(keys), distance + 1, queries.shape[1])
        for row, (query, key) in enumerate(itertools.product(queries, keys)):
            stream[row, 0], stream[row, -1] = key, query
        hooks.append(before(block, lambda _: stream.clone()))
        pattern = self.reference.patterns(torch.ones(stream.shape[:2], dtype=torch.long), hooks)[layer]
        scores = (pattern[:, head, -1, 0].log() - pattern[:, head, -1, 1].log()).view(len(queries), len(keys))
        without_biases = scores[:-1, :-1] - scores[:-1, -1:] - scores[-1:, :-1] + scores[-1, -1]
        return (without_biases / sizes[0] / sizes[1]).numpy()
