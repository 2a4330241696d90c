"""Tiny random models of every supported family, built from their config classes."""

import torch
import transformers as tf
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, processors

import circuits

SIZES = dict(
    vocab_size=96, hidden_size=32, num_hidden_layers=3, num_attention_heads=4,
    max_position_embeddings=96, bos_token_id=0, eos_token_id=0, pad_token_id=0,
)  # fmt: skip
DENSE = dict(SIZES, intermediate_size=48)
GROUPED = dict(DENSE, num_key_value_heads=2)

CONFIGS = {
    "gpt2": (tf.GPT2Config, SIZES),
    "neox": (tf.GPTNeoXConfig, DENSE),
    "llama": (tf.LlamaConfig, GROUPED),
    "mistral": (tf.MistralConfig, dict(GROUPED, sliding_window=8)),
    "qwen2": (tf.Qwen2Config, GROUPED),
    "qwen3": (tf.Qwen3Config, dict(GROUPED, head_dim=16)),
    "gemma2": (
        tf.Gemma2Config,
        dict(GROUPED, head_dim=8, sliding_window=8, final_logit_softcapping=2.0, query_pre_attn_scalar=8),
    ),
    "olmo2": (tf.Olmo2Config, GROUPED),
    "phi": (tf.PhiConfig, DENSE),
    "opt": (tf.OPTConfig, dict(SIZES, ffn_dim=48, word_embed_proj_dim=32)),
    "gpt_neo": (tf.GPTNeoConfig, dict(DENSE, attention_types=[[["global", "local", "global"], 1]], window_size=8)),
    "bloom": (tf.BloomConfig, {k: v for k, v in SIZES.items() if k != "max_position_embeddings"}),
}


def tiny(family, seed=0, **changes):
    """A transformers model whose weights, norms and biases are all large enough to matter."""
    config_class, sizes = CONFIGS[family]
    return randomised(config_class(**{**sizes, **changes}), seed)


WORDS = ["A", "B", "C", "Mary", "John", "gave", "to", "NA", "007", "Zoë", "the", "said"]
HOSTILE = ["<|endoftext|>", "</script>", "<b>", "$x$", "<img/src=x/onerror=alert(1)>", "&amp;", "%{x}"]


def word_tokenizer(bos=True, adds_bos=False):
    """50 tokens. A token is a run of non-spaces with the space before it, or a newline."""
    words = ["<s>", "<unk>", "\n", *WORDS, *(f" {word}" for word in WORDS + HOSTILE), " to,", ' "Mary"', '"Mary"']
    words += [f" w{index}" for index in range(50 - len(words))]
    return tokenizer_of(words, bos, adds_bos)


def tokenizer_of(words, bos=True, adds_bos=False):
    core = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, unk_token="<unk>"))
    core.pre_tokenizer = pre_tokenizers.Split(Regex(r" ?\S+|\s"), "isolated")
    if adds_bos:
        core.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    return tf.PreTrainedTokenizerFast(tokenizer_object=core, unk_token="<unk>", bos_token="<s>" if bos else None)


def byte_tokenizer(sentencepiece=False):
    """A token for each byte, so that all but ASCII is split. It also has " the", and " é" without its last byte."""
    if sentencepiece:
        words, merges = [*(f"<0x{byte:02X}>" for byte in range(256)), "▁", "t", "h", "e"], [("▁", "t")]
    else:
        words, merges = sorted(pre_tokenizers.ByteLevel.alphabet()), [("Ġ", "t"), ("Ġt", "h"), ("Ġth", "e"), ("Ġ", "Ã")]
    ids = {word: index for index, word in enumerate(["<s>", *words, *map("".join, merges)])}
    core = Tokenizer(models.BPE(ids, merges, byte_fallback=sentencepiece))
    if sentencepiece:
        core.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
        steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
        core.decoder = decoders.Sequence(steps)
    else:
        core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    return tf.PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>")


def reading(model, tokenizer=None):
    """The model as a bridge that has a tokenizer."""
    bridge = circuits.load(model)
    vars(bridge)["_tokenizer"] = tokenizer or word_tokenizer()
    return bridge


def randomised(config, seed=0):
    torch.manual_seed(seed)
    model = tf.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(0.2 * torch.randn_like(parameter))
    return model
