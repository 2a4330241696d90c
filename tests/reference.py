"""Every experiment with plain torch hooks on the transformers model itself. It uses neither our code nor a bridge."""

import itertools
import re
from contextlib import ExitStack, contextmanager, suppress
from functools import wraps

import plain
import torch
from torch import nn

OUTPUT = re.compile(r"(^|\.)(o_proj|c_proj|out_proj|dense|Wo)$")


def first(output):
    return output[0] if isinstance(output, tuple | list) else output


def before(module, function):
    def hook(_, inputs):
        changed = function(inputs[0])
        return None if changed is None else (changed, *inputs[1:])

    return lambda: module.register_forward_pre_hook(hook)


def after(module, function):
    return lambda: module.register_forward_hook(lambda _, inputs, output: function(output))


@contextmanager
def hooked(hooks):
    with ExitStack() as stack:
        for hook in hooks:
            stack.enter_context(hook())
        yield


def remembered(method):
    """For what a reference measures of its model as it is. Tokens count by their values."""

    @wraps(method)
    def measured_once(self, *arguments):
        key = method, *(str(given.tolist()) if torch.is_tensor(given) else given for given in arguments)
        if key not in self.measured:
            self.measured[key] = method(self, *arguments)
        return self.measured[key]

    return measured_once


class Reference:
    """The model must not be changed while this is in use."""

    def __init__(self, model):
        self.model, count = model, model.config.get_text_config().num_hidden_layers
        self.measured = {}
        lists = [one for one in model.modules() if isinstance(one, nn.ModuleList) and len(one) == count]
        ran = set()
        self.logits(torch.arange(4)[None], [after(one[0], lambda _, one=one: ran.add(one)) for one in lists])
        self.blocks = next(one for one in lists if one in ran)
        self.attention, self.output = {}, {}
        for layer, block in enumerate(self.blocks):
            for module in block.modules():
                outputs = [child for name, child in module.named_children() if OUTPUT.search(name)]
                if outputs and re.search("Attention|MLA", type(module).__name__):
                    self.attention[layer], self.output[layer] = module, outputs[0]
        self.heads = {layer: len(pattern[0]) for layer, pattern in self.patterns(torch.arange(4)[None]).items()}

    @torch.no_grad()
    def logits(self, tokens, hooks=()):
        with hooked(hooks):
            return self.model(tokens, use_cache=False, output_attentions=True).logits

    def seen(self, tokens, place, module, hooks=()):
        """A module's input or output."""
        return self._run_to(tokens, place, module, hooks) if hooks else self._unhooked(tokens, place, module).clone()

    @remembered
    def _unhooked(self, tokens, place, module):
        return self._run_to(tokens, place, module, ())

    def _run_to(self, tokens, place, module, hooks):
        kept = []

        def keep(value):
            kept.append(first(value).clone())
            raise plain.Seen

        with suppress(plain.Seen):
            self.logits(tokens, [*hooks, place(module, keep)])
        return kept[0]

    def patterns(self, tokens, hooks=()):
        found = {}

        def keep(layer):
            return after(self.attention[layer], lambda output: found.update({layer: self._pattern(output)}))

        self.logits(tokens, [*hooks, *map(keep, self.attention)])
        return found

    @staticmethod
    def _pattern(output):
        return next(one for one in output[1:] if isinstance(one, torch.Tensor) and one.ndim == 4)

    def z(self, tokens, layer, hooks=()):
        return self.seen(tokens, before, self.output[layer], hooks).view(*tokens.shape, self.heads[layer], -1)

    def setting(self, layer, heads, z):
        def put(value):
            return plain.setter(plain.column(heads), z, z.shape)(value, None)

        return before(self.output[layer], put)

    def resampling(self, source, heads):
        layers = {layer for layer, _ in heads}
        return [self.setting(at, [head for layer, head in heads if layer == at], self.z(source, at)) for at in layers]

    def effect(self, task, base, hooks):
        return (plain.metric(self.logits(base, hooks), task) - plain.metric(self._unhooked_logits(base), task)).numpy()

    @remembered
    def _unhooked_logits(self, tokens):
        return self.logits(tokens)

    @remembered
    def frozen(self, tokens):
        """Hooks that hold every head, MLP, router and mixer at what it gives on these tokens."""
        inside = {module for attention in self.attention.values() for module in attention.modules()}
        matrices = [one for one in self.blocks.modules() if any(p.ndim > 1 for p in one.parameters(recurse=False))]
        calls = {module: [] for module in matrices if module not in inside}

        def copied(output):
            return tuple(map(copied, output)) if isinstance(output, tuple) else output.clone()

        self.logits(tokens, [after(one, lambda output, one=one: calls[one].append(copied(output))) for one in calls])

        def replaying(module):
            def hook():
                left = iter(calls[module])
                return after(module, lambda _: copied(next(left)))()

            return hook

        heads = [(layer, head) for layer, count in self.heads.items() for head in range(count)]
        return [*map(replaying, calls), *self.resampling(tokens, heads)]

    @remembered
    def columns(self, layer):
        """For each module of an attention, which of its output columns are queries, keys or values, by what they move:
        a key moves later queries' attention, a query only its own, and a value only later outputs."""
        attention, made = self.attention[layer], {}
        modules = [
            module
            for name, module in attention.named_modules()
            if name and module is not self.output[layer] and "sub_norm" not in name and "indexer" not in name
            and (module._parameters or name == "v_norm")
        ]  # fmt: skip

        def cut_loose(module):
            def hook(output):
                made[module] = output.detach().requires_grad_()
                return made[module].clone()

            return after(module, hook)

        hooks = [*map(cut_loose, modules), after(attention, lambda output: made.update(pattern=self._pattern(output)))]
        with hooked([*hooks, before(self.output[layer], lambda z: made.update(z=z))]), torch.enable_grad():
            self.model(torch.arange(1, 7)[None], use_cache=False, output_attentions=True)
            ends = made.pop("pattern")[0, :, -1], made.pop("z").view(6, -1)[-1]
            weighed = [(end * torch.linspace(1, 2, end.numel()).view_as(end)).sum() for end in ends]
            slopes = [
                torch.autograd.grad(one, list(made.values()), retain_graph=True, materialize_grads=True)
                for one in weighed
            ]
        found = {"q": {}, "k": {}, "v": {}}
        for module, *each in zip(made, *slopes, strict=True):
            looks, moves = ((slope != 0).flatten(0, -2).float().mean(0) for slope in each)
            found["q"][module], found["k"][module] = (looks > 0) & (looks < 0.3), looks > 0.3
            found["v"][module] = (looks == 0) & (moves > 0.3)
        return found

    def cut(self, base, source, senders, receivers, into):
        """The textbook's path patch, into receivers of one layer. Returns its hooks, and that layer's pattern."""
        (layer,), changed = {layer for layer, _ in receivers}, [*self.frozen(base), *self.resampling(source, senders)]
        fed = []
        for module, mask in self.columns(layer)[into].items():
            made = self.seen(base, after, module, changed)
            fed.append(after(module, lambda value, made=made, mask=mask: made.where(mask, value)))
        hook = self.setting(layer, [head for _, head in receivers], self.z(base, layer, fed))
        return [hook], self.patterns(base, fed)[layer]

    def direct(self, tokens, layer, head):
        """The logits that a head adds before any soft cap, with all else held and each norm at its scale in this
        run."""
        z, held, norm = self.z(tokens, layer), self._held(tokens, layer), self._norms(tokens)[-1]
        # Small enough for a soft cap to leave it alone.
        hooks = [*held, self._at_its_scale(norm, tokens), after(self.model.get_output_embeddings(), lambda x: x / 1024)]
        return 1024 * (self.logits(tokens, hooks) - self.logits(tokens, [*hooks, self.setting(layer, [head], 0 * z)]))

    def write(self, tokens, layer, head):
        """What a head adds to the output of its layer, with all else held."""
        z, held, block = self.z(tokens, layer), self._held(tokens, layer), self.blocks[layer]
        without = self.seen(tokens, after, block, [*held, self.setting(layer, [head], 0 * z)])
        return self.seen(tokens, after, block) - without

    def adding(self, layer, vector, where):
        """The hook that adds a vector to a layer's input, at the positions [example, pos] that are true."""
        return before(self.blocks[layer], lambda stream: stream + where[..., None] * vector.to(stream))

    @remembered
    def _norms(self, tokens):
        """In the order in which they run."""
        order, norms = [], [one for one in self.model.modules() if "Norm" in type(one).__name__]
        self.logits(tokens, [after(one, lambda _, one=one: order.append(one)) for one in norms])
        return order

    @remembered
    def _held(self, tokens, layer):
        """The hooks of `frozen`, and one that holds the scale of any norm on this layer's attention output."""
        held, written = [*self.frozen(tokens)], self.seen(tokens, after, self.output[layer])
        for norm in set(self._norms(tokens)) & set(self.blocks[layer].modules()):
            given = self.seen(tokens, before, norm)
            if given.shape == written.shape and torch.equal(given, written):
                held.append(self._at_its_scale(norm, tokens))
        return held

    def _at_its_scale(self, norm, tokens):
        def spread(x):
            centres = "RMS" not in type(norm).__name__
            return (x - centres * x.mean(-1, keepdim=True)).square().mean(-1, keepdim=True).sqrt()

        given = []  # One module can serve as the first norm and as the last. The last counts.
        self.logits(tokens, [before(norm, given.append)])
        calls = itertools.cycle(given)

        def hook(_, inputs, output):
            bias = norm.forward(0 * inputs[0])
            return (output - bias) * spread(inputs[0]) / spread(given[-1]) + bias if next(calls) is given[-1] else None

        return lambda: norm.register_forward_hook(hook)

    @remembered
    def maps(self, layer, head):
        """A head's matrices [d_model, width] as the model applies them at position 0, with each norm's division left
        out: the slope of its query, key and value in the stream, and of the stream in its output."""
        tokens, made = torch.ones(1, 1, dtype=torch.long), {}
        width = self.seen(tokens, before, self.blocks[layer]).shape[-1]

        def linear(norm):
            def hook(_, inputs, output):
                x = inputs[0]
                centred = x - ("RMS" not in type(norm).__name__) * x.mean(-1, keepdim=True)
                return (norm.forward(1024 * x) - norm.forward(0 * x)) * centred.square().mean(-1, keepdim=True).sqrt()

            return lambda: norm.register_forward_hook(hook)

        norms = [
            linear(one)
            for one in self.blocks[layer].modules()
            if "Norm" in type(one).__name__ and not list(one.children())
        ]
        basis, found = torch.eye(width + 1, width)[:, None], {}
        for site, masks in self.columns(layer).items():
            hooks = [*norms, before(self.blocks[layer], lambda _: basis.clone())]
            many, parts = tokens.repeat(width + 1, 1), [(one, mask) for one, mask in masks.items() if mask.any()]
            each = torch.cat([self.seen(many, after, one, hooks)[..., mask].flatten(1) for one, mask in parts], dim=1)
            made[site] = each[:-1] - each[-1]
        heads, z_width = self.heads[layer], self.z(tokens, layer).shape[-1]
        for site, each in made.items():
            each = each.view(width, -1, z_width if site == "v" else made["q"].shape[1] // heads)
            found[site] = each[:, head * each.shape[1] // heads]

        z, many = torch.zeros(z_width + 1, 1, heads, z_width), tokens.repeat(z_width + 1, 1)
        z[:, 0, head] = torch.eye(z_width + 1, z_width)
        written = self.seen(tokens, after, self.output[layer])
        post = [
            one
            for one in self.blocks[layer].children()
            if "Norm" in type(one).__name__ and torch.equal(self.seen(tokens, before, one), written)
        ]
        hooks = [*map(linear, post), self.setting(layer, list(range(heads)), z)]
        each = self.seen(many, after, (*post, self.output[layer])[0], hooks).flatten(1)
        return found | {"o": each[:-1] - each[-1]}
