"""What the code of transformers' familiar model families fixes or assumes, and their config.json does not say.

A family is a config's `model_type`. With these tables, the cost of such a model follows from its config's keys,
without importing transformers.
"""

# Whether an MLP has a gate is in no config: it is part of the family's code.
UNGATED_MLP = {"gpt2", "gpt_neo", "gpt_neox", "gptj", "opt", "bloom", "phi", "starcoder2"}
GATED_MLP = {
    *("llama", "mistral", "ministral", "mixtral", "qwen2", "qwen2_moe", "qwen3", "qwen3_moe", "phi3", "smollm3"),
    *("gemma", "gemma2", "gemma3_text", "olmo", "olmo2", "olmo3", "olmoe", "granite", "stablelm", "cohere"),
    *("gpt_oss", "deepseek_v2", "deepseek_v3", "kimi_k2"),
}
FAMILIAR = UNGATED_MLP | GATED_MLP

# Families whose MLP, if the config gives no width for it, is 4 times the model's width.
MLP_FOUR_TIMES_WIDTH = {"gpt2", "gpt_neo", "gptj", "bloom"}

# Families in which d_head is not d_model / n_heads, so that the config must give it.
SEPARATE_HEAD_DIM = {"qwen3", "gemma", "gemma2", "gemma3_text", "gpt_oss"}

# Families whose number of key-value heads defaults to a constant, and not to n_heads, so that the config must give it.
GROUPED_BY_DEFAULT = SEPARATE_HEAD_DIM | {
    "mistral",
    "ministral",
    "mixtral",
    "qwen2",
    "qwen2_moe",
    "qwen3_moe",
    "starcoder2",
    "smollm3",
    "stablelm",
}

# Families that have a sliding window even where the config names none.
WINDOWED_BY_DEFAULT = {"mistral", "ministral", "gemma2", "gemma3_text", "gpt_oss", "olmo3"}

# Families whose sliding window, if they have one, holds in every layer.
WINDOW_IN_EVERY_LAYER = {"mistral", "mixtral", "phi3", "starcoder2"}
