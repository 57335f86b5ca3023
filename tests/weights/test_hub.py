"""Models by name, from a hub on loopback that answers 404 to every listing."""

import json
import os
import shutil
import time
from collections import Counter
from types import SimpleNamespace

import huggingface_hub.constants
import huggingface_hub.hf_api
import huggingface_hub.utils._http
import pytest
import torch
import transformers.utils.hub
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

from megarlhf import Group, UserError, build_actor
from megarlhf.config.sections.reward import RewardModelConfig
from megarlhf.data.examples import Prompt
from megarlhf.models.pretrained import Pretrained
from megarlhf.parallel.world import once_per_node, world
from megarlhf.rewards.classifier import ClassifierScorer
from tests.support import models
from tests.support.launch import on_ranks
from tests.support.mock_hub import DROP, MockHub
from tests.support.published import KimiSpecimen
from tests.support.tokenizer_files import add_unlisted_files

NAME = "someone/model"
PROMPT, RESPONSE = [1, 9, 12], [20, 31, 2]


def point_client_at(url, cache, patch):
    """Do what HF_ENDPOINT and HF_HOME do, which the hub's client reads only when it is imported."""
    constants = huggingface_hub.constants
    patch.setattr(constants, "ENDPOINT", url)
    patch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")
    patch.setattr(constants, "HF_HUB_CACHE", str(cache))
    patch.setattr(constants, "HF_HUB_OFFLINE", False)
    patch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    patch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    patch.setattr(huggingface_hub.hf_api.api, "endpoint", url)
    patch.setattr(transformers.utils.hub, "_hf_api", None, raising=False)  # a client that remembers its endpoint


@pytest.fixture(scope="module")
def sharded(tmp_path_factory):
    folder = models.save_model(tmp_path_factory.mktemp("hub") / "sharded", "qwen3", shard="30KB")
    (folder / "pytorch_model.bin").write_text("The same weights again, which nobody should download.")
    return folder


@pytest.fixture
def hub(sharded, tmp_path, monkeypatch):
    without_backoff = SimpleNamespace(**vars(time) | {"sleep": lambda seconds: None})
    monkeypatch.setattr(huggingface_hub.utils._http, "time", without_backoff)
    with MockHub() as hub:
        point_client_at(hub.url, tmp_path / "cache", monkeypatch)
        hub.publish(NAME, sharded)
        yield hub


def assert_loads_as(folder):
    """Assert that the hub's model has the log-probs and the chat template that Transformers finds in a local folder."""
    actor = build_actor(NAME, dtype="float32")
    logits = AutoModelForCausalLM.from_pretrained(folder)(torch.tensor([PROMPT + RESPONSE])).logits[0]
    expected = logits[len(PROMPT) - 1 : -1, : models.VOCAB].log_softmax(1)[range(len(RESPONSE)), RESPONSE]
    torch.testing.assert_close(actor.log_probs([Group(PROMPT, [RESPONSE])])[0], expected, atol=1e-5, rtol=0)
    assert actor.tokenizer.chat_template == models.TEMPLATE


def test_a_sharded_model_loads_with_no_listing_and_each_file_is_downloaded_once(hub, sharded):
    assert_loads_as(sharded)
    assert_loads_as(sharded)
    assert len(list(sharded.glob("model-*.safetensors"))) > 1
    files = [name for name in hub.downloads() if "?" not in name]  # the others asked in vain for the named templates
    assert files == sorted(set(os.listdir(sharded)) - {"pytorch_model.bin"})


def test_reading_a_config_downloads_nothing_else(hub):
    assert Pretrained(NAME, config_only=True).architecture.num_layers == 7
    assert hub.downloads() == ["config.json"]


@pytest.mark.parametrize("status", [403, 404])
def test_a_mirror_may_deny_an_absent_file_without_the_hubs_error_code(hub, sharded, status):
    hub.faults = {"vocab.txt": status, "model.safetensors": status}
    assert_loads_as(sharded)


def test_a_classifier_with_only_pytorch_model_bin_scores(hub, tmp_path):
    folder = models.save_model(tmp_path / "classifier", "qwen3", AutoModelForSequenceClassification, num_labels=1)
    samples = [(Prompt([], "w9 w12", "", None, None, "a test"), "w20 w31")]
    expected = ClassifierScorer(RewardModelConfig(path=str(folder)), torch.float32)(samples)
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    hub.publish("someone/classifier", folder)
    assert ClassifierScorer(RewardModelConfig(path="someone/classifier"), torch.float32)(samples) == expected


@pytest.mark.parametrize("hub_is", ["turned off", "unreachable", "closed to this user"])
def test_a_model_that_only_transformers_has_cached_loads_without_the_hub(hub, tmp_path, hub_is, monkeypatch):
    folder = models.save_model(tmp_path / "whole", "qwen3")
    hub.publish(NAME, folder)
    AutoModelForCausalLM.from_pretrained(NAME)
    AutoTokenizer.from_pretrained(NAME)
    hub.requests.clear()
    if hub_is == "turned off":
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    else:
        hub.faults["*"] = DROP if hub_is == "unreachable" else 401
    assert_loads_as(folder)
    assert len(hub.requests) == (0 if hub_is == "turned off" else 1)


@pytest.mark.parametrize("fault", [429, 500, DROP])
@pytest.mark.parametrize("file", ["chat_template.jinja", "model.safetensors.index.json"])
def test_a_failure_on_an_optional_file_is_not_taken_for_its_absence(hub, sharded, file, fault):
    hub.faults[file] = fault
    with pytest.raises(UserError, match=f"{file} cannot be downloaded"):
        build_actor(NAME)
    hub.faults.clear()
    assert_loads_as(sharded)


def test_a_restart_does_not_settle_for_half_a_download_while_the_hub_is_busy(hub):
    for hub.faults in ({"chat_template.jinja": 429}, {"*": 429}):
        with pytest.raises(UserError, match=r"chat_template\.jinja cannot be downloaded \(.*429.*Try again later"):
            Pretrained(NAME)


@pytest.mark.parametrize("name", ["someone/modle", "not a name"])
def test_a_wrong_name_is_refused(hub, name):
    with pytest.raises(UserError, match=f"{name}: not a folder, and the hub did not serve it .* Check the name"):
        build_actor(name)


def test_a_busy_hub_is_not_taken_for_a_wrong_name(hub):
    hub.faults["*"] = 503
    with pytest.raises(UserError, match=r"503.*\)\. Try again later"):
        build_actor(NAME)


def test_weights_come_from_the_commit_that_the_config_came_from(hub, tmp_path):
    model = Pretrained(NAME)
    hub.publish(NAME, models.save_model(tmp_path / "newer", "qwen3", num_hidden_layers=1))
    assert "model.layers.6.mlp.up_proj.weight" in model.stored.headers
    assert Pretrained(NAME).architecture.num_layers == 1


def test_an_index_without_a_weight_map_is_refused(hub, sharded, tmp_path):
    shutil.copytree(sharded, tmp_path / "broken")
    (tmp_path / "broken/model.safetensors.index.json").write_text(json.dumps({"metadata": {}}))
    hub.publish(NAME, tmp_path / "broken")
    with pytest.raises(UserError, match=r"index\.json has no weight_map"):
        build_actor(NAME)


def load_on_two_nodes(url, caches):
    """Open the model as one of two ranks on a node with its own cache. Return its tensors' names, and two errors."""
    node = str(world().rank // 2)
    errors = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GROUP_RANK", node)
        point_client_at(url, caches / node, patch)
        model = Pretrained(NAME)
        assert model.folder.is_relative_to(caches / node)
        for failing in (lambda: Pretrained("someone/modle"), lambda: once_per_node("a bug", lambda: str(1 / 0))):
            with pytest.raises((UserError, ZeroDivisionError)) as error:
                failing()
            errors.append(str(error.value))
        tensors = sorted(model.stored.headers)
    world().barrier()  # rank 0 serves the store that the others still read
    return tensors, *errors


def test_one_rank_of_each_node_asks_the_hub_and_tells_the_others(hub, tmp_path):
    tensors = sorted(Pretrained(NAME).stored.headers)
    with pytest.raises(UserError):
        Pretrained("someone/modle")
    of_one_rank = Counter(hub.requests)
    hub.requests.clear()

    results = on_ranks(4, {"load": (load_on_two_nodes, hub.url, tmp_path)})["load"]
    assert Counter(hub.requests) == of_one_rank + of_one_rank
    for loaded, wrong_name, bug in results:
        assert loaded == tensors and "Check the name" in wrong_name and "division by zero" in bug


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (["adapter_config.json", "adapter_model.safetensors"], "it is a PEFT adapter"),
        (["model-Q4_K_M.gguf"], "the hub has no config.json under this name.*GGUF"),
        (["config.json", "pytorch_model.bin"], "its weights are in pytorch_model.bin"),
    ],
)
def test_a_repository_of_another_kind_is_told_what_it_is_and_no_weights_are_downloaded(
    hub, sharded, tmp_path, files, message
):
    (tmp_path / "other").mkdir()
    for file in files:
        shutil.copy(sharded / "config.json", tmp_path / "other" / file)
    hub.publish(NAME, tmp_path / "other")
    with pytest.raises(UserError, match=message):
        build_actor(NAME)
    assert files[-1] not in hub.downloads()


def serve_template_listing(hub, folder):
    """Make the mock list a repository's named chat templates, as the real hub does."""
    paths = [file.relative_to(folder).as_posix() for file in folder.glob("additional_chat_templates/*")]
    listing = json.dumps([{"type": "file", "path": path, "size": 1, "oid": "0"} for path in paths]).encode()

    class Listing(hub.RequestHandlerClass):
        def do_GET(self):
            return self._answer(200, body=listing) if "/tree/" in self.path else super().do_GET()

    hub.RequestHandlerClass = Listing


@pytest.mark.parametrize(("lists", "templates"), [(True, {"tool_use", "terse"}), (False, {"tool_use"})])
def test_a_hub_models_export_has_the_tokenizers_other_files(hub, tmp_path, lists, templates):
    folder = models.save_model(tmp_path / "whole", "qwen3")
    add_unlisted_files(folder)
    hub.publish(NAME, folder)
    if lists:
        serve_template_listing(hub, folder)
    build_actor(NAME).save_pretrained(tmp_path / "out")
    exported = AutoTokenizer.from_pretrained(tmp_path / "out")
    assert exported.chat_template.keys() == {"default", *templates} and "newer" in exported.get_vocab()


def test_the_code_that_an_export_needs_is_fetched_with_what_it_imports(hub, tmp_path):
    folder = KimiSpecimen().save(tmp_path / "kimi")
    (folder / "modeling_deepseek.py").write_text("from .helper import something\n")
    (folder / "helper.py").write_text("something = 1\n")
    hub.publish("someone/kimi", folder)
    build_actor("someone/kimi").save_pretrained(tmp_path / "export")
    assert {file.name for file in (tmp_path / "export").glob("*.py")} == {*KimiSpecimen.CODE, "helper.py"}
