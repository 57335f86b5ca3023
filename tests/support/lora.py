"""LoRA's cases for the ranks, and PEFT as their oracle."""

import re
from functools import cache

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

from megarlhf import Layout
from megarlhf.config.sections.lora import LoRAConfig
from megarlhf.config.sections.roles import TrainedConfig
from megarlhf.engine.roles import Actor, Critic
from megarlhf.models.adapted import Adapted
from megarlhf.models.pretrained import Pretrained
from megarlhf.rollout.reshard import Resharder
from tests.support import cases, oracle

PREFIX = "base_model.model."


def is_scalar(path):
    return path.name.endswith("reward")


def load_base(path):
    return oracle.load(path, AutoModelForSequenceClassification if is_scalar(path) else AutoModelForCausalLM)


def load_with_peft(path, adapter):
    """PEFT's model, which must have taken every tensor of the file, and have no adapter that the file lacks."""
    from peft import PeftConfig, PeftModel

    config = PeftConfig.from_pretrained(adapter)
    config.inference_mode = False
    model = PeftModel(load_base(path), config)
    report = model.load_adapter(adapter, "default", is_trainable=True)
    assert not report.missing_keys and not report.unexpected_keys
    return model.eval()


def save_by_peft(path, folder, **settings):
    """An adapter that PEFT makes and saves, with a B that is not zero."""
    from peft import LoraConfig, get_peft_model

    torch.manual_seed(1)
    task = "SEQ_CLS" if is_scalar(path) else "CAUSAL_LM"
    config = LoraConfig(**{"r": 3, "lora_alpha": 2, "init_lora_weights": False, "task_type": task} | settings)
    get_peft_model(load_base(path), config).save_pretrained(folder)
    return folder


def save_random(path, folder, **settings):
    """An adapter that we save, with new values in its file. PEFT cannot write experts one by one, and reads them so."""
    source = Adapted(Pretrained(path), LoRAConfig(**{"rank": 3, "alpha": 2} | settings), "actor.lora", seed=0)
    (Critic if is_scalar(path) else Actor)(source, Layout(), torch.float32, 40).save_adapter(folder)
    tensors = load_file(folder / "adapter_model.safetensors")
    generator = torch.Generator().manual_seed(1)
    randomised = {key: 0.2 * torch.randn(tensor.shape, generator=generator) for key, tensor in tensors.items()}
    save_file(randomised, folder / "adapter_model.safetensors")
    return folder


def as_in_files(tensors, rank):
    """PEFT's tensors under our internal names. It stacks a layer's experts, and joins gate and up into one LoRA."""
    found = {}
    for key, tensor in tensors.items():
        name = oracle.internal_name(re.sub(r"\.(modules_to_save\.)?default", "", key.removeprefix(PREFIX)))
        stack = re.fullmatch(r"(.*\.experts)((?:\.base_layer)?)\.(lora_[AB])\.weight", name)
        if not stack:
            found[name] = tensor
            continue
        projections = ["gate_proj", "up_proj"] if stack[2] else ["down_proj"]
        joint_rank = rank * len(projections)
        is_a = stack[3] == "lora_A"
        experts = tensor.unflatten(0, (-1, joint_rank)) if is_a else tensor.unflatten(1, (joint_rank, -1)).movedim(2, 0)
        for number, expert in enumerate(experts):
            for index, projection in enumerate(projections):
                rows = expert.chunk(len(projections))[index]
                part = rows if is_a else rows.chunk(len(projections), 1)[index]
                found[f"{stack[1]}.{number}.{projection}.{stack[3]}.weight"] = part
    return found


@cache
def by_peft(path, adapter):
    """The outputs, the gradients of `cases.objective`, and the merged weights."""
    model = load_with_peft(path, adapter)
    if is_scalar(path):
        first = second = oracle.values(model.get_base_model(), oracle.GROUPS)
    else:
        first, second = oracle.log_probs_and_entropy(model, oracle.GROUPS, cases.TEMPERATURE, oracle.vocab_of(path))
    cases.objective(first, second, torch.arange(len(first))).backward()
    gradients = {key: weight.grad for key, weight in model.named_parameters() if weight.requires_grad}
    gradients = as_in_files(gradients, model.peft_config["default"].r)
    norm = torch.cat([gradient.flatten() for gradient in gradients.values()]).norm().item()
    merged = oracle.as_stored(model.merge_and_unload().state_dict())
    return {"outputs": first.detach(), "gradients": gradients, "grad_norm": norm, "merged": merged}


def learn(path, adapter, layout, folder, rollout=None, dtype=torch.float32, recompute=False, offload=False):
    """A reference, and then a trained role on the same weights: a forward pass, a reshard, an update and the exports.

    `rollout` is the TP and EP sizes of generation.
    """
    base = Pretrained(path)
    kind = Critic if is_scalar(path) else Actor
    reference = kind(base, layout, dtype, 40, offload)
    source = Adapted(base, LoRAConfig(adapter_path=str(adapter)), "actor.lora", seed=0)
    role = kind(source, layout, dtype, 40, offload, TrainedConfig(grad_clip=0, recompute=recompute))

    def outputs(of):
        return of.forward(oracle.GROUPS, of.head() if kind is Critic else of.head(cases.TEMPERATURE))

    def loss(outputs, index):
        return cases.objective(outputs[:, 0], outputs[:, -1], index), {}

    result = {"reference": outputs(reference), "outputs": outputs(role)}
    if rollout:
        with Resharder(role, rollout[0], ep=rollout[1]).resharded() as model:
            result["generates_with"] = cases.slices(model)
    head = role.head() if kind is Critic else role.head(cases.TEMPERATURE, entropy=True)
    with role.training():
        result["grad_norm"] = role.optimizer_step(oracle.GROUPS, head, loss, cases.LR)["grad_norm"]
        if role.mesh.dp_cp_group.size() == 1 or layout.fsdp:
            result["gradients"] = cases.slices(role.model, cases.gradients(role))
        own, others = role.model.weights, reference.model.weights
        shared = {name for name in others if own[name].untyped_storage() is others[name].untyped_storage()}
        result["not_shared"] = sorted(others.keys() - shared)
    result |= {"outputs_after": outputs(role), "reference_after": outputs(reference)}
    role.save_pretrained(folder / "model")
    role.save_adapter(folder / "adapter")
    return result


def outputs_of(model, path):
    """What `learn` calls outputs, from a model of Transformers or PEFT."""
    with torch.no_grad():
        if is_scalar(path):
            return oracle.values(getattr(model, "get_base_model", lambda: model)(), oracle.GROUPS)
        return oracle.log_probs_and_entropy(model, oracle.GROUPS, cases.TEMPERATURE, oracle.vocab_of(path))[0]
