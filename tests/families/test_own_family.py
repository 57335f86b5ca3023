"""Adding a family from a file or by a call. test_families.py puts that of examples/lfm2.py through the whole suite."""

import re
import runpy
from dataclasses import replace

import pytest
import torch

from megarlhf import Layout, UserError, build_actor, cli, families
from megarlhf.models.families import FAMILIES, find_family, use_family_file
from megarlhf.user_code.imports import import_file
from tests.support import cases, oracle
from tests.support.families import USERS_FILE, ppo_settings, write_inputs
from tests.support.processes import ROOT
from tests.support.specimens import GROUPS, TEXT_SPECIMENS, USERS_SPECIMEN

WHOLE_HEADS = """
from dataclasses import dataclass
from megarlhf.families import MLP, Architecture, Attention, Family, Layer, RMSNorm

@dataclass(frozen=True, kw_only=True)
class WholeHeads(Attention):
    def layout_problem(self, layout):
        return "splits a head" if self.num_kv_heads % (layout.tp * layout.cp) else None

def describe(config):
    layer = Layer.pre_norm(WholeHeads.from_config(config), MLP.from_config(config), RMSNorm(eps=config.rms_norm_eps))
    return Architecture.from_config(config, [layer] * config.num_hidden_layers)

FAMILIES = [Family(model_type="llama", describe=describe)]
"""


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return USERS_SPECIMEN.save(write_inputs(tmp_path_factory.mktemp("own")) / "lfm2")


@pytest.fixture(autouse=True)
def leave_no_family(monkeypatch):
    monkeypatch.setattr(cli, "set_up_output", lambda rank: None)
    yield
    use_family_file(None)
    FAMILIES.pop("lfm2", None)


def test_a_family_is_unknown_until_it_is_registered(model):
    with pytest.raises(UserError, match=r"'lfm2' is not supported. Supported: .*qwen3_5.*docs/families.md"):
        build_actor(model)
    families.register_family(*import_file(str(USERS_FILE)).FAMILIES)
    expected, _ = oracle.log_probs_and_entropy(oracle.load(model), GROUPS)
    torch.testing.assert_close(torch.cat(build_actor(model).log_probs(GROUPS)), expected.detach(), atol=2e-5, rtol=0)


def test_plan_and_the_export_of_a_lora_checkpoint_take_the_file(model, tmp_path, capsys):
    cli.main(["plan", f"model.path={model}", f"model.family={USERS_FILE}"])
    assert "for each sequence" in capsys.readouterr().out
    lora = "actor.lora.rank=2", "algorithm.adv_estimator=grpo", "trainer.save_freq=2"
    cases.run([*(one for one in ppo_settings(model, tmp_path / "run") if not one.startswith("critic.")), *lora])
    export = ["export", str(tmp_path / "run"), str(tmp_path / "out")]
    with pytest.raises(SystemExit):
        cli.main(export)
    assert "'lfm2' is not supported" in capsys.readouterr().err
    cli.main([*export, "--family", str(USERS_FILE)])
    torch.testing.assert_close(oracle.stored_tensors(tmp_path / "out"), oracle.stored_tensors(tmp_path / "run/model"))


def test_a_layout_that_a_kind_cannot_have_is_refused_with_those_that_work(zoo, tmp_path):
    (tmp_path / "family.py").write_text(WHOLE_HEADS)
    use_family_file(str(tmp_path / "family.py"))
    architecture = build_actor(zoo / "llama").pretrained.architecture
    message = (
        "splits a head. With its other settings as they are, these work: tp=1, pp=2; tp=1, pp=2, cp=3; tp=3, pp=2."
    )
    with pytest.raises(UserError, match=re.escape(message)):
        architecture.check(Layout(tp=2, pp=2), num_ranks=12)
    use_family_file(None)
    assert find_family("llama") is FAMILIES["llama"]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (None, "model.family: .*family.py does not exist"),
        ("import nothing_like_it", "model.family: importing family.py raised ModuleNotFoundError"),
        ("def describe(config): ...", r"lists no families. End it with FAMILIES = \["),
        ("FAMILIES = {'llama': print}", "lists no families"),
        (WHOLE_HEADS.replace("config.rms_norm_eps", "config.eps"), "describe.* raised AttributeError.*eps.*line 11"),
        (WHOLE_HEADS.replace("    return Architecture", "    Architecture"), "returned None, and not an Architecture"),
    ],
    ids=range(6),
)
def test_a_faulty_file_is_refused_before_the_first_step(zoo, tmp_path, source, message):
    if source:
        (tmp_path / "family.py").write_text(source)
    with pytest.raises(UserError, match=message):
        cases.run([*cases.ppo_settings(zoo, tmp_path / "run"), f"model.family={tmp_path / 'family.py'}"])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (("self.kernel = ", "unused = "), r"self_attention.kernel is in its kind's param_specs, and not in its module"),
        (("torch.empty(channels, 1, ", "torch.empty(channels, "), r"kernel has the shape \(23, 4\) in its module, and"),
        (("self.layer_index =", "self.gain = nn.Parameter(torch.ones(1)); self.layer_index ="), r"gain is in its kind"),
    ],
    ids=range(3),
)
def test_a_module_that_differs_from_its_specs_is_refused(model, tmp_path, change, message):
    (tmp_path / "family.py").write_text(USERS_FILE.read_text().replace(*change))
    use_family_file(str(tmp_path / "family.py"))
    with pytest.raises(UserError, match=message):
        build_actor(model)


def test_the_manual_names_every_family_and_every_public_name():
    manual = (ROOT / "docs/families.md").read_text()
    assert [name for name in (*FAMILIES, *families.__all__) if not re.search(rf"`{name}\b", manual)] == []


def test_the_manuals_family_computes_what_transformers_does(tmp_path):
    (source,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/families.md").read_text(), re.DOTALL)
    (tmp_path / "family.py").write_text(source)
    use_family_file(str(tmp_path / "family.py"))
    specimen = replace(USERS_SPECIMEN, model_type="smollm3", config={"no_rope_layer_interval": 2})
    path = specimen.save(tmp_path / "model")
    expected, _ = oracle.log_probs_and_entropy(oracle.load(path), GROUPS)
    torch.testing.assert_close(torch.cat(build_actor(path).log_probs(GROUPS)), expected.detach(), atol=2e-5, rtol=0)


def test_the_comparison_with_transformers_shows_a_wrong_family(zoo, tmp_path):
    largest_difference = runpy.run_path(str(ROOT / "examples/compare_with_transformers.py"))["largest_difference"]
    assert largest_difference(str(zoo / "llama")) < 1e-3
    (tmp_path / "family.py").write_text(
        WHOLE_HEADS.replace("from_config(config), MLP", "from_config(config, window=4), MLP")
    )
    use_family_file(str(tmp_path / "family.py"))
    assert largest_difference(str(zoo / "llama")) > 1e-2


def test_a_key_that_transformers_ignores_in_a_family_changes_nothing(tmp_path):
    (specimen,) = (specimen for specimen in TEXT_SPECIMENS if specimen.model_type == "qwen3_moe")
    path = replace(specimen, config=specimen.config | {"shared_expert_intermediate_size": 8}).save(tmp_path)
    expected, _ = oracle.log_probs_and_entropy(oracle.load(path), GROUPS)
    torch.testing.assert_close(torch.cat(build_actor(path).log_probs(GROUPS)), expected.detach(), atol=2e-5, rtol=0)
