"""A run with LoRA: what it stores and exports, going on from an adapter, and what it refuses."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.distributed.checkpoint import FileSystemReader

from megarlhf import UserError
from megarlhf.commands.export import export_checkpoint
from megarlhf.config.sections.lora import LoRAConfig
from megarlhf.models.adapted import Adapted
from megarlhf.models.pretrained import Pretrained
from megarlhf.planning.machine import Machine
from megarlhf.planning.plan import Plan
from megarlhf.planning.report import open_models
from megarlhf.run.role_loading import open_roles
from megarlhf.weights.lora import projection_of
from tests.support import lora, oracle
from tests.support.mock_hub import MockHub
from tests.support.settings import config_of
from tests.support.small_run import SETTINGS, contents_of, copy_inputs, train_in
from tests.support.specimens import TEXT_SPECIMENS
from tests.weights.test_hub import point_client_at

LORA = "actor.lora.rank=2 critic.lora.rank=3 trainer.save_freq=2 trainer.total_steps=2"
WEIGHTS = "adapter_model.safetensors"


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """The working folder of a finished run, and its metrics."""
    work = copy_inputs(tmp_path_factory.mktemp("lora"))
    return work, train_in(work, LORA)


def opened(path, **settings):
    model = Adapted(Pretrained(path), LoRAConfig(**settings), "actor.lora", seed=0)
    model.weight_map("policy")
    return model


def test_a_checkpoint_holds_only_the_adapters_and_the_value_head(trained):
    def stored(role):
        metadata = FileSystemReader(trained[0] / "run/checkpoints/step_2" / role).read_metadata()
        return {key.partition("/")[2] for key in metadata.state_dict_metadata}

    adapters = {key.removeprefix(lora.PREFIX) for key in load_file(trained[0] / "run/adapter" / WEIGHTS)}
    assert len(adapters) == 2 * 7 and stored("actor") == adapters and stored("critic") == adapters | {"score.weight"}


def test_a_checkpoint_exports_what_the_run_wrote_and_finds_a_base_that_has_moved(trained, tmp_path):
    work = shutil.copytree(trained[0], tmp_path / "work")
    run = str(work / "run")
    export_checkpoint(run, str(tmp_path / "model"), "actor", False)
    export_checkpoint(run, str(tmp_path / "adapter"), "actor", False, adapter=True)
    assert contents_of(tmp_path / "model") == contents_of(work / "run/model")
    assert contents_of(tmp_path / "adapter") == contents_of(work / "run/adapter")

    export_checkpoint(run, str(tmp_path / "critic"), "critic", False, base=str(work / "model"))
    assert oracle.stored_tensors(tmp_path / "critic")["score.weight"].any()
    with pytest.raises(UserError, match=r"is not the model that the actor was trained on.*--base"):
        export_checkpoint(run, str(tmp_path / "wrong"), "actor", False, base=str(tmp_path / "model"))
    with pytest.raises(UserError, match=r"no such folder.*holds only adapters"):
        export_checkpoint(run, str(tmp_path / "wrong"), "actor", False, base=str(tmp_path / "gone"))
    with pytest.raises(UserError, match="holds a model"):
        export_checkpoint(run, str(tmp_path / "model"), "actor", False, adapter=True)


def test_a_run_from_an_adapter_is_the_run_from_its_merged_model_and_its_reference_too(trained, tmp_path):
    work = copy_inputs(tmp_path)
    start = trained[0] / "run"
    common = "trainer.total_steps=2 algorithm.adv_estimator=grpo"
    on_adapter = train_in(work, f"{common} actor.lora.adapter_path={start}/adapter")
    merged = train_in(work, f"{common} model.path={start}/model trainer.output_dir=merged")
    assert on_adapter[0]["val/score"] == merged[0]["val/score"]
    assert on_adapter[1]["actor/entropy"] == pytest.approx(merged[1]["actor/entropy"], rel=1e-5)
    assert on_adapter[1]["actor/ref_kl"] == 0 != on_adapter[2]["actor/ref_kl"]

    to_base = train_in(
        work, f"{common} actor.lora.adapter_path={start}/adapter ref.model.path=model trainer.output_dir=b"
    )
    assert to_base[1]["actor/ref_kl"] != 0


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("actor.lora.rank=4", "actor.lora.rank is not what the run .* began with: that was 2"),
        ("critic.lora.alpha=1", "critic.lora.alpha is not what the run"),
        ("actor.lora.target_modules=[q_proj]", r"target_modules is not .* this command has 1 modules \(q_proj\)"),
        ("actor.lora.adapter_path=run/adapter", "actor.lora.adapter_path is not what the run"),
    ],
)
def test_a_resume_refuses_other_adapters(trained, change, message):
    with pytest.raises(UserError, match=message):
        train_in(trained[0], f"{LORA} trainer.total_steps=3 {change}")


def test_a_users_own_adapter_in_the_output_folder_is_not_replaced(trained, tmp_path):
    shutil.copytree(trained[0] / "run/adapter", copy_inputs(tmp_path) / "run/adapter")
    with pytest.raises(UserError, match=r"adapter/adapter_\w+\.\w+"):
        train_in(tmp_path, LORA)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("actor.lora.alpha=4", "would have no effect, because actor.lora.rank is 0"),
        ("actor.lora.rank=2 actor.lora.target_modules=[]", "takes a list of modules"),
        ("actor.lora.rank=2 actor.moe.bias_update_rate=0.1", "routers, which LoRA freezes"),
        ("critic.lora.rank=2 kernels.transformer_engine=true", "does not run with Transformer Engine"),
    ],
)
def test_settings_that_cannot_work_are_refused(overrides, message):
    with pytest.raises(UserError, match=message):
        config_of([*SETTINGS, *overrides.split()])


@pytest.mark.parametrize(
    ("targets", "message"),
    [
        (["q_proj", "lm_head"], "'lm_head' is no module that can be adapted.*Choose from: q_proj, k_proj"),
        ("q_proj", "'q_proj' matches no module.*a list in brackets"),
        ("(", "is no regular expression"),
        (["gate_proj"], r"experts.0.gate_proj is adapted, and \S+experts.0.up_proj is not"),
        (["gate_proj", "up_proj"], r"experts.0.down_proj is not. Adapt all"),
    ],
)
def test_targets_that_cannot_work_are_refused(zoo, targets, message):
    with pytest.raises(UserError, match=f"actor.lora.target_modules: .*{message}"):
        opened(zoo / "qwen3_moe", rank=2, target_modules=targets)


@pytest.mark.parametrize(
    ("target", "message"),
    [("gate_proj", r"o_proj, w1, w3, w2\.$"), ("w1", r"0\.w1 is adapted.*0\.w3 is not.*in w2 alone")],
)
def test_a_refusal_names_the_modules_as_the_checkpoint_does(tmp_path, target, message):
    (mixtral,) = (specimen for specimen in TEXT_SPECIMENS if specimen.model_type == "mixtral")
    with pytest.raises(UserError, match=message):
        opened(mixtral.save(tmp_path), rank=2, target_modules=[target])


def test_excluded_modules_get_no_adapter(zoo, caplog):
    modules = opened(zoo / "qwen3_moe", rank=2, exclude_modules=r".*\.experts\..*").lora.modules
    assert sorted(projection_of(module) for module in modules if ".mlp." in module) == [
        "down_proj",
        "gate_proj",
        "up_proj",
    ]
    assert len(modules) == 4 * 4 + 3 and not caplog.text
    opened(zoo / "qwen3_moe", rank=2, exclude_modules="q_proj")
    assert "exclude_modules=q_proj matches none" in caplog.text


def test_an_adapter_on_its_own_merged_model_draws_a_warning(trained, caplog):
    opened(trained[0] / "model", adapter_path=str(trained[0] / "run/adapter"))
    assert not caplog.text
    opened(trained[0] / "run/model", adapter_path=str(trained[0] / "run/adapter"))
    assert "with no adapter merged in" in caplog.text


def test_the_planner_refuses_an_adapter_of_another_model(trained, zoo):
    settings = f"model.path={zoo / 'llama'}", f"actor.lora.adapter_path={trained[0]}/run/adapter"
    with pytest.raises(UserError, match="Check that it was trained on"):
        open_models(config_of([*SETTINGS, *settings]))


def test_roles_share_a_model_however_its_path_is_spelled(trained, tmp_path):
    model = trained[0] / "model"
    (tmp_path / "link").symlink_to(model)
    paths = f"model.path={model}", f"ref.model.path={model}/", f"critic.model.path={tmp_path}/link"
    config = config_of([*SETTINGS, *LORA.split(), *paths])
    assert len({source.base for source in open_roles(config, Pretrained(model)).values()}) == 1
    roles = Plan.of(config, open_models(config), Machine(1, 1, 2**36), itemsize=4).roles
    assert roles["ref"].lender is roles["critic"].lender is roles["actor"]


def edit_tensors(edit):
    def change(folder):
        tensors = load_file(folder / WEIGHTS)
        edit(tensors, next(key for key in sorted(tensors) if "lora_B" in key))
        save_file(tensors, folder / WEIGHTS)

    return change


def edit_config(**changes):
    def change(folder):
        path = folder / "adapter_config.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | changes))

    return change


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (edit_config(use_dora=True), "use_dora=True, which is not supported. Merge it"),
        (edit_config(rank_pattern={"q_proj": 8}), "rank_pattern"),
        (edit_config(init_lora_weights="pissa_niter_4"), "init_lora_weights"),
        (edit_config(init_lora_weights="astra"), "init_lora_weights"),
        (edit_config(peft_type="IA3"), "its peft_type is 'IA3'"),
        (edit_config(r="2"), "r in adapter_config.json must be a whole number"),
        (edit_config(r=5), r"has shape \(2, \d+\), and \(5, \d+\) is needed"),
        (edit_tensors(lambda tensors, key: tensors.pop(key)), "and no lora_B"),
        (
            edit_tensors(lambda tensors, key: tensors.update({"lm_head.weight": torch.ones(1)})),
            "lm_head.weight is no ad",
        ),
        (lambda folder: (folder / WEIGHTS).rename(folder / "adapter_model.bin"), "pickled"),
        (lambda folder: (folder / WEIGHTS).write_bytes(b"cut"), "is damaged"),
        (lambda folder: (folder / "adapter_config.json").unlink(), "it has no adapter_config.json"),
    ],
)
def test_an_adapter_that_is_damaged_or_of_another_kind_is_refused(trained, tmp_path, damage, message):
    folder = shutil.copytree(trained[0] / "run/adapter", tmp_path / "adapter")
    damage(folder)
    with pytest.raises(UserError, match=f"actor.lora.adapter_path={folder}: .*{message}"):
        opened(trained[0] / "model", adapter_path=str(folder))


def test_an_adapter_is_fetched_from_the_hub(trained, tmp_path, monkeypatch):
    with MockHub() as hub:
        point_client_at(hub.url, tmp_path, monkeypatch)
        hub.publish("someone/adapter", trained[0] / "run/adapter")
        fetched = opened(trained[0] / "model", adapter_path="someone/adapter")
    local = opened(trained[0] / "model", adapter_path=str(trained[0] / "run/adapter"))
    assert fetched.fingerprint == local.fingerprint != local.base.fingerprint
