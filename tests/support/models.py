"""Small random models with awkward sizes, saved by Transformers."""

import json
import random
import shutil

import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSequenceClassification, PreTrainedTokenizerFast

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
VOCAB = 50  # of the tokenizer; the embeddings have more rows
WORDS = ["<unk>", "<s>", "</s>", "<turn>", "user", "assistant", "system", *(f"w{i}" for i in range(7, VOCAB))]
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<turn>{{ m.role }} {{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<turn>assistant{% endif %}"
)
_LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_SHORT = {"original_max_position_embeddings": 16, "rope_theta": 100.0}
ZOO = {  # family, layers, heads, KV heads, and the rest of the config
    "llama": ("llama", 5, 9, 3, {"tie_word_embeddings": True, "rope_parameters": _LLAMA3 | _SHORT}),
    "llama_bias": ("llama", 3, 4, 4, {"attention_bias": True, "mlp_bias": True, "vocab_size": 160,
                                      "rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 100.0}}),
    "qwen2": ("qwen2", 3, 14, 2, {"rope_parameters": {"rope_type": "yarn", "factor": 4.0} | _SHORT}),
    "qwen3": ("qwen3", 7, 4, 2, {"tie_word_embeddings": True, "attention_bias": True, "vocab_size": 53}),
    "qwen3_moe": ("qwen3_moe", 4, 4, 2, {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 11,
                                         "norm_topk_prob": True, "mlp_only_layers": [2], "vocab_size": 53}),
    "deepseek": ("deepseek_v3", 4, 3, 3, {
        "first_k_dense_replace": 2, "n_routed_experts": 12, "n_group": 4, "topk_group": 2, "num_experts_per_tok": 3,
        "moe_intermediate_size": 7, "kv_lora_rank": 10, "q_lora_rank": 9, "qk_nope_head_dim": 6, "qk_rope_head_dim": 8,
        "v_head_dim": 5, "rope_parameters": {"rope_type": "yarn", "factor": 4.0, "mscale": 0.7, "mscale_all_dim": 1.0}
        | _SHORT}),
}  # fmt: skip
REWARD = """
def score(data_source, solution_str, ground_truth, extra_info):
    words = solution_str.split()
    return {"score": sum(len(word) == 3 and word > ground_truth for word in words) / 3, "words": len(words)}
"""


def make_tokenizer(bos=True):
    core = Tokenizer(models.WordLevel({word: index for index, word in enumerate(WORDS)}, unk_token="<unk>"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    core.add_special_tokens(WORDS[:4])
    if bos:
        core.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    special = {"unk_token": "<unk>", "eos_token": "</s>", "pad_token": "</s>", **({"bos_token": "<s>"} if bos else {})}
    return PreTrainedTokenizerFast(tokenizer_object=core, chat_template=TEMPLATE, **special)


@torch.no_grad()
def randomize(model):
    """Draw all of a model's parameters: norms and biases too, or a mix-up of them would not show."""
    for key, parameter in model.named_parameters():
        is_around_one = "norm" in key and bool(parameter.any())  # Gemma's norms start at zero
        # A delta net's heads then differ in how fast they forget, and its norms do not magnify rounding errors.
        spread = 1.0 if key.endswith(("A_log", "conv1d.weight")) else 0.15
        parameter.normal_(1.0 if is_around_one else 0.0, spread)
    for key, bias in model.named_buffers():
        if key.endswith("correction_bias"):  # as large as DeepSeek's own, whose differences bf16 would lose
            bias.normal_(5.0, 0.05)
    return model


def save_model(folder, name, auto=AutoModelForCausalLM, dtype=torch.float32, shard="1GB", tokenizer=None, **changes):
    family, layers, heads, kv_heads, rest = ZOO[name]
    sizes = {"hidden_size": 4 * heads, "head_dim": 8, "intermediate_size": 37, "vocab_size": 64}
    tokens = {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": None, "max_position_embeddings": 64}
    depth = {"num_hidden_layers": layers, "num_attention_heads": heads, "num_key_value_heads": kv_heads}
    torch.manual_seed(0)
    model = auto.from_config(AutoConfig.for_model(family, **sizes | tokens | depth | rest | changes))
    randomize(model).to(dtype).save_pretrained(folder, max_shard_size=shard)
    # Transformers reads every Qwen2 folder with Qwen's own tokenizer class, which the word list does not suit.
    if tokenizer or family != "qwen2":
        (tokenizer or make_tokenizer()).save_pretrained(folder)
    return folder


def edit_model(source, folder, tensors=None, **config):
    """A copy of a model, with `tensors` applied to its dict of weights and keys of its config changed."""
    shutil.copytree(source, folder)
    if tensors:
        weights = load_file(source / "model.safetensors")
        tensors(weights)
        save_file(weights, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(json.loads((source / "config.json").read_text()) | config))
    return folder


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def build_zoo(root):
    for name in ZOO:
        save_model(root / name, name, shard="20KB" if name == "qwen2" else "1GB")
    save_model(root / "bf16", "qwen3", dtype=torch.bfloat16)
    save_model(root / "reward", "llama", AutoModelForSequenceClassification, num_labels=1)
    save_model(root / "moe_reward", "deepseek", AutoModelForSequenceClassification, num_labels=1, q_lora_rank=None)
    aligned = {"hidden_size": 16, "moe_intermediate_size": 8, "qk_nope_head_dim": 8}  # as the GPU's kernels need
    save_model(root / "aligned", "deepseek", **aligned)
    generation = {"eos_token_id": [2, 7], "do_sample": True, "top_k": 2, "repetition_penalty": 3.0}
    (root / "llama" / "generation_config.json").write_text(json.dumps(generation))
    draw = random.Random(0)
    prompts = [" ".join(draw.choices(WORDS[8:], k=draw.randint(1, 20))) for _ in range(23)]
    rows = [{"prompt": prompt, "ground_truth": f"w{draw.randint(15, 35)}"} for prompt in prompts]
    write_rows(root / "train.jsonl", rows[:13])
    write_rows(root / "val.jsonl", rows[13:])
    rankings = []
    for row in rows:  # of different sizes, with ties, and with responses of 1 to 11 words
        size = draw.randint(2, 5)
        responses = [" ".join(draw.choices(WORDS[8:], k=draw.randint(1, 11))) for _ in range(size)]
        ranks = draw.sample([0, 1, *draw.choices(range(4), k=size - 2)], size)
        rankings.append(row | {"responses": responses, "ranks": ranks})
    write_rows(root / "rankings_train.jsonl", rankings[:13])
    write_rows(root / "rankings_test.jsonl", rankings[13:])
    (root / "reward.py").write_text(REWARD)
    return root
