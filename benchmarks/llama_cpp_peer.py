"""llama.cpp as a generator of many responses at once, through its C interface. `make peers` builds it for this CPU."""

import os
import tempfile
import time
from pathlib import Path
from typing import Any

import gguf
import llama_cpp
import numpy as np
import torch
from transformers import AutoModelForCausalLM

_TYPES = {
    "f32": gguf.GGMLQuantizationType.F32,
    "f16": gguf.GGMLQuantizationType.F16,
    "bf16": gguf.GGMLQuantizationType.BF16,
}
_BATCH_TOKENS = 512  # llama.cpp's own default for one pass


def write_gguf(model_name: str, precision: str, path: Path) -> None:
    """Write a Llama model's weights, unquantised. The prompts come as ids, so it needs no tokenizer."""
    model = AutoModelForCausalLM.from_pretrained(model_name, dtype=torch.float32)
    config = model.config
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_vocab_size(config.vocab_size)
    writer.add_tokenizer_model("none")
    writer.add_context_length(config.max_position_embeddings)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in model.named_parameters():
        if name.endswith(("q_proj.weight", "k_proj.weight")):  # its RoPE rotates neighbours, not halves
            weight = weight.view(-1, 2, config.head_dim // 2, weight.shape[1]).transpose(1, 2).flatten(0, 2)
        kind = _TYPES[precision if weight.dim() == 2 else "f32"]
        values = gguf.quants.quantize(weight.detach().numpy(), kind)
        writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), values, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


class LlamaCpp:
    """One context, with a KV cache for each of `num_seqs` sequences."""

    def __init__(self, path: Path, num_seqs: int, max_length: int, flash_attention: bool) -> None:
        self._silence = llama_cpp.llama_log_callback(lambda *_: None)
        llama_cpp.llama_log_set(self._silence, None)
        model = llama_cpp.llama_model_load_from_file(bytes(path), llama_cpp.llama_model_default_params())
        settings = llama_cpp.llama_context_default_params()
        settings.n_seq_max = num_seqs
        settings.n_ctx = num_seqs * -(-max_length // 256) * 256
        settings.n_batch = settings.n_ubatch = _BATCH_TOKENS
        settings.n_threads = settings.n_threads_batch = len(os.sched_getaffinity(0))
        settings.flash_attn_type = int(flash_attention)
        self._context = llama_cpp.llama_init_from_model(model, settings)
        self._vocab_size = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(model))
        self._batch = llama_cpp.llama_batch_init(_BATCH_TOKENS, 0, 1)
        self._sampler = llama_cpp.llama_sampler_chain_init(llama_cpp.llama_sampler_chain_default_params())
        llama_cpp.llama_sampler_chain_add(self._sampler, llama_cpp.llama_sampler_init_dist(0))

    def generate(self, prompts: list[list[int]], num_tokens: int) -> list[list[int]]:
        """Sample so many tokens after each prompt, all side by side, from the whole softmax."""
        llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(self._context), False)
        for seq, prompt in enumerate(prompts):
            self._decode([(token, position, seq) for position, token in enumerate(prompt[:-1])], with_logits=False)
        sequences = [list(prompt) for prompt in prompts]
        for _ in range(num_tokens):
            self._decode([(ids[-1], len(ids) - 1, seq) for seq, ids in enumerate(sequences)], with_logits=True)
            for seq, ids in enumerate(sequences):
                ids.append(llama_cpp.llama_sampler_sample(self._sampler, self._context, seq))
        return [ids[-num_tokens:] for ids in sequences]

    def last_logits(self) -> np.ndarray:
        """Return the first sequence's logits in the last step."""
        return np.ctypeslib.as_array(llama_cpp.llama_get_logits_ith(self._context, 0), [self._vocab_size]).copy()

    def _decode(self, entries: list[tuple[int, int, int]], with_logits: bool) -> None:
        batch = self._batch
        batch.n_tokens = len(entries)
        for index, (token, position, seq) in enumerate(entries):
            batch.token[index], batch.pos[index], batch.logits[index] = token, position, with_logits
            batch.n_seq_id[index], batch.seq_id[index][0] = 1, seq
        assert llama_cpp.llama_decode(self._context, batch) == 0


def measure_generation(
    model_name: str, precision: str, prompts: list[list[int]], num_tokens: int, num_seqs: int, flash_attention: bool
) -> dict[str, Any]:
    """Time all prompts, `num_seqs` at a time, after checking that the converted model is the original."""
    with tempfile.TemporaryDirectory() as folder:
        write_gguf(model_name, precision, Path(folder, "model.gguf"))
        peer = LlamaCpp(Path(folder, "model.gguf"), num_seqs, max(map(len, prompts)) + num_tokens, flash_attention)
    peer.generate(prompts[:1], 1)
    with torch.no_grad():
        expected = AutoModelForCausalLM.from_pretrained(model_name, dtype=torch.float32)(torch.tensor(prompts[:1]))
    gap = torch.from_numpy(peer.last_logits()).softmax(0) - expected.logits[0, -1].softmax(0)
    assert gap.abs().max() < 0.05, gap.abs().max()

    start = time.perf_counter()
    for first in range(0, len(prompts), num_seqs):
        peer.generate(prompts[first : first + num_seqs], num_tokens)
    return {"seconds": [time.perf_counter() - start]}
