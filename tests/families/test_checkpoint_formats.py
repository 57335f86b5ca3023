"""Checkpoints in the names, forms and quantisations that their makers publish, and the exports of those."""

import json
import logging
import re
from dataclasses import replace
from functools import cache

import pytest
import torch
import transformers
from safetensors.torch import save_file
from transformers import AutoModelForSequenceClassification
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from megarlhf import Layout, UserError, build_actor
from megarlhf.commands.export import export_checkpoint
from megarlhf.config.sections.lora import LoRAConfig
from megarlhf.engine.roles import Actor, Critic
from megarlhf.models.adapted import Adapted
from megarlhf.models.export import export
from megarlhf.models.pretrained import Pretrained
from megarlhf.weights.shard_slice import as_slices, whole_box
from tests.support import cases, lora, oracle, vision
from tests.support.models import edit_model, write_rows
from tests.support.published import PUBLISHED_SPECIMENS, KimiSpecimen
from tests.support.specimens import TEXT_SPECIMENS

SPECIMENS = {one.model_type: one for one in (*TEXT_SPECIMENS, *PUBLISHED_SPECIMENS, *vision.VISION_SPECIMENS)}
GROUPS = oracle.GROUPS[2:]
MTP = {"mtp.fc.weight": torch.rand(3, 6), "mtp.layers.0.mlp.experts.gate_up_proj": torch.rand(2, 4, 3)}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """Gives the folder to which Transformers has saved a family's specimen."""
    return cache(lambda model_type: SPECIMENS[model_type].save(tmp_path_factory.mktemp("formats") / model_type))


def actor_of(path, **options):
    return Actor(Pretrained(path, **options), Layout(), torch.float32, 40)


def assert_computes_as(actor, path):
    with torch.no_grad():
        expected, _ = oracle.log_probs_and_entropy(oracle.load(path), GROUPS, vocab=oracle.vocab_of(path))
    torch.testing.assert_close(torch.cat(actor.log_probs(GROUPS)), expected, atol=2e-5, rtol=0)


def assert_same_tensors(folder, expected):
    torch.testing.assert_close(oracle.stored_tensors(folder), oracle.stored_tensors(expected), atol=0, rtol=0)


def assert_boxes_are_parts_of_the_whole(source, expected):
    """Every expert's tensor is as expected, and so is a box that starts and ends inside any block."""
    for name in (name for name in expected if ".experts." in name):
        shape = tuple(expected[name].shape)
        for box in (whole_box(shape), tuple(range(size // 2 + 1, size - 1) for size in shape)):
            assert torch.equal(source.read(name, shape, box), expected[name][as_slices(box)].float()), name


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


# Names


def expanded(pattern):
    """`a{b,c}` is `ab` and `ac`."""
    if not (choice := re.search(r"\{([^{}]*)\}", pattern)):
        return {pattern}
    return {key for one in choice[1].split(",") for key in expanded(pattern.replace(choice[0], one, 1))}


NORMS = "{input,post_attention}_layernorm.weight"
ATTENTION = "self_attn.{q,k,v,o}_proj.weight"
HEAD_NORMS = "self_attn.{q,k}_norm.weight"
GATED = "{gate,up,down}_proj.weight"
DELTA_NET = "linear_attn.{A_log,dt_bias,{conv1d,norm,out_proj}.weight}"
STACKS = "mlp.{gate.weight,experts.{gate_up,down}_proj}"
SHARED = f"mlp.shared_expert{{_gate.weight,.{GATED}}}"
SIGMOID_MOE = f"mlp.{{,experts.N.,shared_experts.}}{GATED} mlp.gate.{{weight,e_score_correction_bias}}"
PUBLISHED = {  # the prefix of the decoder's keys, and the keys of its layers
    "qwen3_5_moe": (
        "model.language_model.",
        f"{NORMS} {ATTENTION} {HEAD_NORMS} {DELTA_NET} linear_attn.in_proj_{{qkv,z,a,b}}.weight {STACKS} {SHARED}",
    ),
    "qwen3_next": (
        "model.",
        f"{NORMS} {ATTENTION} {HEAD_NORMS} {DELTA_NET} linear_attn.in_proj_{{qkvz,ba}}.weight {SHARED} "
        f"mlp.{{,experts.N.}}{GATED} mlp.gate.weight",
    ),
    "qwen3_vl_moe": ("model.language_model.", f"{NORMS} {ATTENTION} {HEAD_NORMS} {STACKS}"),
    "gpt_oss": (
        "model.",
        f"{NORMS} self_attn.{{sinks,{{q,k,v,o}}_proj.{{weight,bias}}}} mlp.router.{{weight,bias}} "
        "mlp.experts.{gate_up,down}_proj{,_bias}",
    ),
    "gemma3": (
        "language_model.model.",
        f"{NORMS} {{pre,post}}_feedforward_layernorm.weight {ATTENTION} {HEAD_NORMS} mlp.{GATED}",
    ),
    "mixtral": ("model.", f"{NORMS} {ATTENTION} block_sparse_moe.{{gate,experts.N.{{w1,w2,w3}}}}.weight"),
    "glm4_moe": ("model.", f"{NORMS} {ATTENTION} self_attn.{{q,k,v}}_proj.bias {HEAD_NORMS} {SIGMOID_MOE}"),
    "kimi_k2": (
        "model.",
        f"{NORMS} self_attn.{{{{q_a,q_b,kv_b,o}}_proj,kv_a_proj_with_mqa,{{q,kv}}_a_layernorm}}.weight {SIGMOID_MOE}",
    ),
}


@pytest.mark.parametrize("model_type", PUBLISHED)
def test_a_random_model_is_exported_under_the_published_keys(model_type, saved, tmp_path):
    actor = actor_of(saved(model_type), seed=0)
    actor.save_pretrained(tmp_path)
    prefix, patterns = PUBLISHED[model_type]
    expected = {key for pattern in patterns.split() for key in expanded(f"{prefix}layers.N.{pattern}")}
    expected |= expanded(prefix + "{embed_tokens,norm}.weight")
    keys = {re.sub(r"\.\d+\.", ".N.", key) for key in oracle.stored_tensors(tmp_path) if key.startswith(prefix)}
    assert keys == expected
    assert_computes_as(actor, tmp_path)


def stack_experts(path, transposed=False):
    """An edit that stores the experts as Transformers has them in memory, or transposed."""
    stacks = {key: stack for key, stack in oracle.load(path).state_dict().items() if ".experts." in key}

    def edit(weights):
        for key in [key for key in weights if ".experts." in key]:
            del weights[key]
        weights.update({key: (stack.mT if transposed else stack).contiguous() for key, stack in stacks.items()})

    return edit


def as_in_memory(path):
    """An edit that stores a model under the names that Transformers has for it in memory."""

    def edit(weights):
        weights.clear()
        weights.update({key: tensor.clone() for key, tensor in oracle.load(path).state_dict().items()})

    return edit


def rename(old, new):
    """An edit that changes a prefix of the keys."""

    def edit(weights):
        for key in [key for key in weights if key.startswith(old)]:
            weights[new + key.removeprefix(old)] = weights.pop(key)

    return edit


FORMS = {  # a family, and a function from the folder that Transformers saved to an edit of its weights
    "stacked": ("qwen3_5_moe", stack_experts),
    "stacked, though published one by one": ("qwen3_moe", stack_experts),
    "Mixtral as in memory": ("mixtral", as_in_memory),
    "transposed": ("qwen3_vl_moe", lambda path: stack_experts(path, transposed=True)),
    "text, with the whole one's prefix": ("qwen3_5_text", lambda path: rename("model.", "model.language_model.")),
    "with a layer that drafts": ("qwen3_next", lambda path: lambda weights: weights.update(MTP)),
    "Gemma as published": ("gemma3", lambda path: rename("vision_tower.", "vision_tower.vision_model.")),
    "Gemma as in memory": ("gemma3", as_in_memory),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_form_that_transformers_does_not_write_is_read_and_kept(form, saved, tmp_path):
    model_type, make_edit = FORMS[form]
    source = edit_model(saved(model_type), tmp_path / "source", make_edit(saved(model_type)))
    actor = actor_of(source)
    export(actor.model, tmp_path / "export", file_bytes=20_000)
    assert_same_tensors(tmp_path / "export", source)
    index = json.loads((tmp_path / "export/model.safetensors.index.json").read_text())
    assert index["weight_map"].keys() == oracle.stored_tensors(source).keys()
    assert_computes_as(actor, tmp_path / "export")


@pytest.mark.parametrize("width", [12, 24])
@pytest.mark.parametrize("transposed", [False, True])
def test_a_square_stack_is_told_from_its_transpose_by_the_other_stack(width, transposed, tmp_path):
    specimen = SPECIMENS["qwen3_moe"]
    config = specimen.config | {"hidden_size": 24, "moe_intermediate_size": width, "num_hidden_layers": 1}
    path = replace(specimen, config=config).save(tmp_path / "saved")
    source = Pretrained(edit_model(path, tmp_path / "stacked", stack_experts(path, transposed)))
    assert_boxes_are_parts_of_the_whole(source, oracle.stored_tensors(path))


GATE_UP = "model.layers.0.mlp.experts.gate_up_proj"


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({GATE_UP: None}, "needs a gate_up_proj and a down_proj"),
        ({f"{GATE_UP}_bias": torch.zeros(74)}, "is no stack of experts"),
        ({GATE_UP: torch.zeros(4, 23, 74)}, r"lacks .*experts\.4\.gate_proj"),
        ({GATE_UP: torch.zeros(6, 23, 74)}, rf"no use for .*experts\.5\.gate_proj.weight \(in {GATE_UP}\)"),
        ({f"{GATE_UP}_bias": torch.zeros(5, 73)}, "no two equal halves"),
        ({"model.layers.0.mlp.experts.1.up_proj.weight": torch.zeros(37, 23)}, "hold the same weights"),
        ({f"{GATE_UP}_blocks": torch.zeros(5, 74, 1, 16, dtype=torch.uint8)}, f"MXFP4, and needs {GATE_UP}_scales"),
    ],
)
def test_stacks_that_do_not_fit_are_refused(changes, message, saved, tmp_path):
    source = edit_model(saved("gpt_oss"), tmp_path / "source")
    weights = oracle.stored_tensors(source) | changes
    save_file({key: tensor for key, tensor in weights.items() if tensor is not None}, source / "model.safetensors")
    with pytest.raises(UserError, match=message):
        Pretrained(source).weight_map("policy")


# Quantisation and dtypes


def test_mxfp4_is_dequantised_as_transformers_does_and_exported_unquantised(tmp_path):
    specimen = SPECIMENS["gpt_oss"]  # as in the real ones, the hidden size is the experts' width
    path = replace(specimen, config=specimen.config | {"hidden_size": 64, "intermediate_size": 64}).save(tmp_path / "m")
    packed, plain = {}, {}
    for key, stack in oracle.stored_tensors(path).items():
        if key.endswith(("experts.gate_up_proj", "experts.down_proj")):
            blocks = torch.randint(256, (len(stack), stack.shape[2], 2, 16), dtype=torch.uint8)
            scales = torch.randint(119, 124, blocks.shape[:3], dtype=torch.uint8)
            packed |= {f"{key}_blocks": blocks, f"{key}_scales": scales}
            plain[key] = convert_moe_packed_tensors(blocks, scales)

    def quantise(weights):
        weights.update(packed)
        for key in plain:
            del weights[key]

    source = edit_model(path, tmp_path / "source", quantise, quantization_config={"quant_method": "mxfp4"})
    expected = edit_model(path, tmp_path / "expected", lambda weights: weights.update(plain))
    assert_boxes_are_parts_of_the_whole(Pretrained(source), oracle.as_stored(oracle.stored_tensors(expected)))
    actor = actor_of(source)
    actor.save_pretrained(tmp_path / "export")
    assert_same_tensors(tmp_path / "export", expected)
    assert "quantization_config" not in config_of(tmp_path / "export")
    assert_computes_as(actor, tmp_path / "export")


@pytest.mark.parametrize(("model_type", "transposed"), [("qwen3_5_moe_text", False), ("qwen3_vl_moe", True)])
def test_stacks_in_fp8_are_dequantised_and_so_is_a_layer_that_drafts(model_type, transposed, saved, tmp_path):
    plain = {}

    def quantise(weights):
        stack_experts(saved(model_type), transposed)(weights)
        weights.update({} if transposed else MTP)
        for key in [key for key in weights if ".experts." in key]:
            experts, rows, columns = weights[key].shape
            scales = 2.0 ** torch.randint(-9, -5, (experts, -(-rows // 4), -(-columns // 4)))  # so bf16 is exact
            of_elements = torch.kron(scales, torch.ones(1, 4, 4))[:, :rows, :columns]
            weights[key] = (weights[key] / of_elements).clamp(-448, 448).to(torch.float8_e4m3fn)
            weights[f"{key}_scale_inv"] = scales.bfloat16()
            plain[key] = (weights[key].float() * of_elements).bfloat16()

    fp8 = {"quant_method": "fp8", "weight_block_size": [4, 4]}
    source = edit_model(saved(model_type), tmp_path / "source", quantise, quantization_config=fp8)
    actor = actor_of(source)
    actor.save_pretrained(tmp_path / "export")
    exported = oracle.stored_tensors(tmp_path / "export")
    torch.testing.assert_close({key: exported[key] for key in exported if ".experts." in key}, plain, atol=0, rtol=0)
    assert_computes_as(actor, tmp_path / "export")


@pytest.mark.parametrize("scheme", [{"quant_method": "compressed-tensors"}, {"quant_method": "fp8"}])
def test_another_quantisation_is_refused(scheme, saved, tmp_path):
    with pytest.raises(UserError, match="only block-scaled FP8 and gpt-oss's MXFP4"):
        Pretrained(edit_model(saved("glm4_moe"), tmp_path / "source", quantization_config=scheme))


def test_a_checkpoint_in_bf16_with_some_tensors_in_fp32_loads_in_both(saved, tmp_path):
    def as_released(weights):
        weights.update({key: tensor.bfloat16() for key, tensor in weights.items() if not key.endswith("A_log")})

    source = edit_model(saved("qwen3_5_text"), tmp_path / "source", as_released)
    build_actor(source, dtype="float32").save_pretrained(tmp_path / "fp32")
    assert_same_tensors(tmp_path / "fp32", source)
    build_actor(source, dtype="bfloat16").save_pretrained(tmp_path / "bf16")
    rounded = {key: tensor.bfloat16() for key, tensor in oracle.stored_tensors(source).items()}
    torch.testing.assert_close(oracle.stored_tensors(tmp_path / "bf16"), rounded, atol=0, rtol=0)


# What is not trained


def test_glms_layer_that_drafts_is_left_out_of_the_weights_and_the_config(saved, tmp_path, caplog):
    extra = {"model.layers.3.eh_proj.weight": torch.zeros(23, 46)}
    source = edit_model(saved("glm4_moe"), tmp_path / "source", lambda w: w.update(extra), num_nextn_predict_layers=1)
    actor_of(source).save_pretrained(tmp_path / "export")
    assert "1 tensors of multi-token prediction are not loaded or exported" in caplog.text
    assert_same_tensors(tmp_path / "export", saved("glm4_moe"))
    assert config_of(tmp_path / "export")["num_nextn_predict_layers"] == 0


def sft(source, folder, *settings, row=None):
    write_rows(folder / "rows.jsonl", [row or {"prompt": "w9 w10", "response": "w11 w12"}])
    common = "task=sft model.dtype=float32 data.train_batch_size=1 trainer.total_steps=1 trainer.save_freq=1"
    paths = f"model.path={source}", f"data.train_files={folder / 'rows.jsonl'}", f"trainer.output_dir={folder / 'run'}"
    cases.run([*common.split(), "actor.optim.lr=0.01", "data.max_prompt_length=30", *paths, *settings])
    return folder / "run"


@pytest.mark.parametrize(
    ("model_type", "rank"), [("gpt_oss", 0), ("gpt_oss", 2), ("gemma3", 0), ("gemma3", 2), ("qwen3_5_moe_text", 0)]
)
def test_a_run_and_its_checkpoint_export_the_sources_forms(model_type, rank, saved, tmp_path, caplog):
    caplog.set_level(logging.INFO, "megarlhf")
    drafts = MTP if model_type.startswith("qwen") else {}
    source = edit_model(saved(model_type), tmp_path / "source", lambda weights: weights.update(drafts))
    run = sft(source, tmp_path, f"actor.lora.rank={rank}", "data.max_response_length=9")
    export_checkpoint(str(run), str(tmp_path / "export"), "actor", best=False)
    assert_same_tensors(tmp_path / "export", run / "model")

    before, after = oracle.stored_tensors(source), oracle.stored_tensors(run / "model")
    assert {key: tensor.shape for key, tensor in after.items()} == {key: t.shape for key, t in before.items()}
    changed = {key for key in before if not torch.equal(before[key], after[key])}
    carried = {key for key in before if key.startswith(("mtp.", "vision_tower.", "multi_modal_projector."))}
    assert changed and not changed & carried
    assert ("neither run nor trained" in caplog.text) == bool(carried)
    assert any(".experts." in key for key in changed) == (model_type != "gemma3" and not rank)


def test_gemma3_refuses_images(saved, tmp_path):
    vision.picture(0).save(tmp_path / "a.png")
    row = {"prompt": "<image> w9", "response": "w11", "images": [str(tmp_path / "a.png")]}
    with pytest.raises(UserError, match="the prompt has images, and the model reads only text"):
        sft(saved("gemma3"), tmp_path, "data.max_response_length=9", row=row)


def test_gemma3_takes_transformers_defaults_for_what_its_config_leaves_out(tmp_path):
    text = {"model_type": "gemma3_text", "hidden_size": 2560, "intermediate_size": 10240, "num_hidden_layers": 34}
    text |= {"sliding_window": 1024, "rope_scaling": {"rope_type": "linear", "factor": 8.0}}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "gemma3", "text_config": text}))
    source = Pretrained(tmp_path, seed=0, config_only=True)
    with torch.device("meta"):
        model = transformers.AutoModelForImageTextToText.from_config(transformers.AutoConfig.from_pretrained(tmp_path))
    expected = {oracle.internal_name(key): tuple(weight.shape) for key, weight in model.named_parameters()}
    assert source.weight_map("policy").tensors == {name: shape for name, shape in expected.items() if name}
    windows = [layer.self_attention.window for layer in source.architecture.layers]
    assert windows == [layer.self_attn.sliding_window for layer in model.model.language_model.layers]

    capped = {"model_type": "gemma3", "text_config": text | {"final_logit_softcapping": 30.0}}
    (tmp_path / "config.json").write_text(json.dumps(capped))
    with pytest.raises(UserError, match=r"final_logit_softcapping=30\.0 is not supported"):
        Pretrained(tmp_path, config_only=True)


# Other files


def test_kimis_export_keeps_the_code_that_other_programs_load_it_with(saved, tmp_path):
    source = edit_model(saved("kimi_k2"), tmp_path / "source")
    with (source / "modeling_deepseek.py").open("a") as file:
        file.write("from .helper import something\n")
    (source / "helper.py").write_text("from .modeling_deepseek import something\n")
    (source / "unrelated.py").touch()
    actor_of(source).save_pretrained(tmp_path / "export")
    code = {file.name: file.read_text() for file in (tmp_path / "export").glob("*.py")}
    assert code == {name: (source / name).read_text() for name in (*KimiSpecimen.CODE, "helper.py")}
    assert config_of(tmp_path / "export") == config_of(source)


def test_mistrals_own_files_are_passed_over(saved, tmp_path):
    source = edit_model(saved("mistral"), tmp_path / "source")
    save_file({"tok_embeddings.weight": torch.zeros(53, 23)}, source / "consolidated.safetensors")
    (source / "params.json").write_text("{}")
    actor_of(source).save_pretrained(tmp_path / "export")
    assert_same_tensors(tmp_path / "export", saved("mistral"))
    assert not (tmp_path / "export/params.json").exists()  # with it, vLLM would look for Mistral's own weights

    (source / "model.safetensors").unlink()
    with pytest.raises(UserError, match="Mistral's own format"):
        actor_of(source)


# Heads and adapters


@pytest.mark.parametrize("model_type", ["gemma3", "gemma3_text", "gpt_oss", "qwen3_5", "kimi_k2", "qwen3_5_moe_text"])
def test_a_critic_is_read_back_and_loads_in_transformers_where_that_has_a_class(model_type, saved, tmp_path):
    def values(critic):
        return critic.forward(GROUPS, critic.head()).flatten()

    critic = Critic(Pretrained(saved(model_type)), Layout(), torch.float32, 40)
    critic.model.weights["output_layer.weight"].data.normal_(0, 0.2)
    critic.save_pretrained(tmp_path)
    assert torch.equal(values(Critic(Pretrained(tmp_path), Layout(), torch.float32, 40)), values(critic))
    if model_type != "qwen3_5_moe_text":
        classifier = oracle.load(tmp_path, AutoModelForSequenceClassification)
        assert config_of(tmp_path)["architectures"] == [type(classifier).__name__]
        torch.testing.assert_close(values(critic), oracle.values(classifier, GROUPS), atol=2e-5, rtol=0)


@pytest.mark.parametrize(
    ("model_type", "targets"),
    [("mixtral", r"model\.layers\.1\..*"), ("mixtral", ["w2", "q_proj"]), ("qwen3_next", ["shared_expert_gate"])],
)
def test_peft_reads_an_adapter_of_some_modules(model_type, targets, saved, tmp_path):
    path = saved(model_type)
    adapter = lora.save_random(path, tmp_path, target_modules=targets)
    source = Adapted(Pretrained(path), LoRAConfig(adapter_path=str(adapter)), "actor.lora", seed=0)
    with torch.no_grad():
        expected, _ = oracle.log_probs_and_entropy(lora.load_with_peft(path, adapter), GROUPS)
    found = torch.cat(Actor(source, Layout(), torch.float32, 40).log_probs(GROUPS))
    torch.testing.assert_close(found, expected, atol=2e-5, rtol=0)


def test_experts_that_are_published_in_stacks_get_no_adapters(saved, caplog):
    caplog.set_level(logging.INFO, "megarlhf")
    modules = Adapted(Pretrained(saved("qwen3_5_moe_text")), LoRAConfig(rank=2), "actor.lora", seed=0).lora.modules
    assert "the routed experts get no adapters" in caplog.text
    assert "model.layers.0.mlp.shared_expert.up_proj" in modules and not any(".experts." in name for name in modules)
    with pytest.raises(UserError, match="'up_proj' is no module that can be adapted"):
        Adapted(Pretrained(saved("gpt_oss")), LoRAConfig(rank=2, target_modules=["up_proj"]), "actor.lora", seed=0)
