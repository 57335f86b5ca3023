"""Vision-language models against Transformers, at several layouts; and each task with images."""

import json
import random
import shutil
from itertools import product, takewhile

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image
from safetensors.torch import save_file
from transformers import AutoModel, AutoProcessor

from megarlhf import Group, Layout, UserError, build_actor, build_reward_model
from megarlhf.commands.export import export_checkpoint
from megarlhf.config.sections.lora import LoRAConfig
from megarlhf.data.chat_template import PROBE_TOOL, ChatTemplate
from megarlhf.data.image_tokens import images_in, plain_ids
from megarlhf.engine.packing import shared_prefix
from megarlhf.engine.roles import Actor
from megarlhf.models.adapted import Adapted
from megarlhf.models.pretrained import Pretrained
from megarlhf.models.vision import tower
from megarlhf.parallel.activity import activity
from megarlhf.rollout.cache_budget import CacheCapacity
from megarlhf.rollout.engine import HybridEngine
from megarlhf.rollout.sampling import SamplingParams
from megarlhf.rollout.scheduler import Scheduler
from megarlhf.weights.weight_map import WeightMap
from tests.support import cases, checks, lora, oracle, templates, vision
from tests.support.launch import on_demand
from tests.support.models import edit_model, make_tokenizer, write_rows
from tests.support.vision import PROMPTS, RESPONSES, SMOLVLM, as_bytes, is_in_tower, picture

pytestmark = pytest.mark.slow

FAMILIES = ("qwen", "idefics")
LAYOUTS = {
    "alone": (1, Layout()),
    "tp2": (2, Layout(tp=2)),
    "pp2": (2, Layout(pp=2)),
    "cp2": (2, Layout(cp=2)),
    "fsdp2": (2, Layout(strategy="fsdp2")),
    "tp2-whole-sequence": (2, Layout(tp=2, sequence_parallel=False)),
    "vpp2": (2, Layout(pp=2, vpp=2)),
    "ep2": (2, Layout(ep=2)),
}
_USUAL_LAYOUTS = ("alone", "tp2", "pp2", "cp2", "fsdp2")
LAYOUTS_BY_MODEL = {
    **dict.fromkeys(FAMILIES, _USUAL_LAYOUTS),
    "qwen3_vl": (*_USUAL_LAYOUTS, "tp2-whole-sequence", "vpp2"),
    "qwen3_vl_moe": ("alone", "ep2"),
    "qwen3_5": ("alone", "tp2", "cp2"),
    "qwen3_5_moe": ("alone", "pp2"),
}
CASES = [(name, layout) for name, layouts in LAYOUTS_BY_MODEL.items() for layout in layouts]
# The preprocessor_config.json of Qwen3-VL and Qwen3.5.
QWEN3_PROCESSOR = {
    "size": {"longest_edge": 16777216, "shortest_edge": 65536},
    "patch_size": 16,
    "temporal_patch_size": 2,
    "merge_size": 2,
    "image_mean": [0.5, 0.5, 0.5],
    "image_std": [0.5, 0.5, 0.5],
    "processor_class": "Qwen3VLProcessor",
    "image_processor_type": "Qwen2VLImageProcessorFast",
}
REAL = [("<image>What colour is it?", [Image.new("RGB", (640, 100), "red")]), ("Say hello.", [])]
REAL_RESPONSES = [[4027, 30, 49279], [33]]
REWARD = """
def score(data_source, solution_str, ground_truth, extra_info, images):
    assert [list(image.getpixel((0, 0))) for image in images] == extra_info["corners"] and "images" not in extra_info
    return len(solution_str) / 10 + len(images)
"""
RUNS = {"alone": (1, []), "tp2": (2, ["actor.parallel.tp=2", "rollout.tp=1", "critic.parallel.tp=1"])}
RUNS["apart"] = 2, ["actor.ranks=0", "critic.ranks=1", "ref.ranks=1"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("vision")
    for name in LAYOUTS_BY_MODEL:
        vision.save_vlm(folder / name, name)
    rows = [
        {"prompt": text, "images": [{"bytes": as_bytes(image), "path": None} for image in images]}
        | {"corners": [list(image.getpixel((0, 0))) for image in images]}
        | {"responses": ["w20 w21", "w22", "w23 w24 w25"], "ranks": [number % 3, 1, 3]}
        for number, (text, images) in enumerate(PROMPTS)
    ]
    pq.write_table(pa.Table.from_pylist(rows), folder / "rows.parquet")
    (folder / "reward.py").write_text(REWARD)
    return folder


@pytest.fixture(scope="module")
def smolvlm(folder):
    """The real weights, and a processor that cuts an image into 3 tiles and not 17, for the tower's sake."""
    source = Pretrained(SMOLVLM)
    copy = folder / "smolvlm"
    copy.mkdir()
    assert source.stored.headers
    for file in source.folder.iterdir():
        (copy / file.name).symlink_to(file)
    file = copy / "preprocessor_config.json"
    settings = json.loads(file.read_text())
    file.unlink()
    file.write_text(json.dumps(settings | {"size": {"longest_edge": 1024}}))
    return copy


def settings(folder, name, task, output, *more):
    """Return the overrides of a short run of `task`, on the model `name`."""
    by_task = {
        "ppo": [f"reward.function={folder}/reward.py:score", "rollout.n=2", "trainer.save_rollouts=true"],
        "offline_ppo": [f"data.cache_dir={folder}/cache"],
    }
    return [
        f"task={task}",
        f"model.path={folder / name}",
        f"trainer.output_dir={folder / output}",
        "actor.optim.lr=1e-3",
        f"data.train_files={folder}/rows.parquet",
        f"data.val_files={folder}/rows.parquet",
        "trainer.total_steps=3",
        "data.train_batch_size=6",
        "actor.ppo_mini_batch_size=3",
        "data.max_response_length=5",
        *by_task.get(task, []),
        *more,
    ]


@pytest.fixture(scope="module")
def results(folder, smolvlm):
    plan = {}
    for name, layout in CASES:
        ranks, sizes = LAYOUTS[layout]
        output = folder / f"{name}-{layout}"
        plan[name, layout] = ranks, vision.look, folder / name, sizes, PROMPTS, RESPONSES, 96, output
    for layout in ("alone", "tp2", "pp2"):
        ranks, sizes = LAYOUTS[layout]
        plan["smolvlm", layout] = ranks, vision.look, smolvlm, sizes, REAL, REAL_RESPONSES, 512
    for layout, (ranks, more) in RUNS.items():
        plan["ppo", layout] = ranks, cases.run, settings(folder, "qwen", "ppo", layout, "trainer.save_freq=3", *more)
    return on_demand(plan)


@pytest.mark.parametrize(("name", "layout"), CASES)
def test_log_probs_gradients_and_samples_match_transformers(results, folder, name, layout):
    log_probs, grad_norm = vision.log_probs_and_grad_norm(folder / name)
    ranks = results(name, layout)
    for result in ranks:
        torch.testing.assert_close(result["log_probs"], log_probs, atol=2e-5, rtol=0)
        assert result["update"]["grad_norm"] == pytest.approx(grad_norm, rel=1e-4)
        assert result["gap"] < 2e-5 and result["sampled"] == results(name, "alone")[0]["sampled"]
    assert sum(result["runs"] for result in ranks) == 4  # each image once, for all passes and ranks

    output = folder / f"{name}-{layout}"
    source, before, after = map(oracle.stored_tensors, (folder / name, output / "before", output / "after"))
    assert source.keys() == before.keys() and all(torch.equal(source[key], before[key]) for key in source)
    assert all(torch.equal(source[key], after[key]) == is_in_tower(key) for key in source)
    vision.load(output / "after")


@pytest.fixture(scope="module")
def real_log_probs(smolvlm):
    with torch.no_grad():
        return vision.expected(smolvlm, REAL, REAL_RESPONSES)[1]


@pytest.mark.parametrize("layout", ["alone", "tp2", "pp2"])
def test_the_real_smolvlm_matches_transformers(results, real_log_probs, layout):
    for result in results("smolvlm", layout):
        torch.testing.assert_close(result["log_probs"], real_log_probs, atol=5e-4, rtol=0)
        assert result["gap"] < 5e-4 and result["sampled"] == results("smolvlm", "alone")[0]["sampled"]


def test_images_of_any_shape_get_the_processors_tokens(folder, smolvlm):
    draw = random.Random(0)
    for path, count in ((folder / "qwen", 25), (folder / "idefics", 25), (smolvlm, 3)):
        actor = build_actor(path)
        for _ in range(count):
            prompt = "w10 <image>\nw11", [picture(0, draw.randint(4, 200), draw.randint(4, 200))]
            assert plain_ids(actor.encode(*prompt)) == vision.inputs_for(path, *prompt)["input_ids"][0].tolist()


@pytest.mark.parametrize("name", FAMILIES)
def test_the_same_text_with_another_image_shares_nothing_from_that_image_on(folder, name):
    actor = build_actor(folder / name)
    first, other, same_image = (actor.encode(*prompt) for prompt in PROMPTS[:3])
    assert plain_ids(first) == plain_ids(other) and not images_in(shared_prefix([first, other]))
    assert images_in(shared_prefix([other, same_image]))
    together = actor._engine.generate([first, other, same_image], SamplingParams(1, 4, temperature=0))
    model = vision.load(folder / name)
    wanted = [
        vision.log_probs(model, vision.inputs_for(folder / name, *prompt), group.responses[0])
        for prompt, group in zip(PROMPTS, together.groups, strict=False)
    ]
    torch.testing.assert_close(together.log_probs, torch.cat(wanted), atol=2e-5, rtol=0)
    assert abs(wanted[0][0] - wanted[1][0]) > 1e-3


def cut_after_image(actor, path, prompt, more_tokens):
    """Return a prompt that ends some tokens after its last image token: our ids, and the inputs for Transformers."""
    ids, inputs = actor.encode(*prompt), vision.inputs_for(path, *prompt)
    end = max(index for index, token in enumerate(ids) if token < 0) + 1 + more_tokens
    return ids[:end], inputs | {"input_ids": inputs["input_ids"][:, :end]}


@pytest.mark.parametrize("name", ["qwen3_vl", "qwen3_5"])
def test_every_gradient_is_right_with_recomputation_and_a_shared_prefix_that_ends_inside_an_image(folder, name):
    path = folder / name
    actor = build_actor(path)
    prompts = [cut_after_image(actor, path, PROMPTS[3], more_tokens) for more_tokens in (0, 3)]
    groups = [Group(ids, RESPONSES) for ids, _ in prompts]
    assert shared_prefix([ids for ids, _ in prompts]) == prompts[0][0][:-1]
    result = cases.learn(path, Layout(), groups, steps=1, max_tokens=200, recompute=True)

    model = vision.load(path)
    log_probs, entropies = [], []
    for (_, inputs), response in product(prompts, RESPONSES):
        logits = model(**vision.continued(model, inputs, response)).logits[0, -len(response) - 1 : -1]
        distribution = torch.distributions.Categorical(logits=logits / cases.TEMPERATURE)
        log_probs.append(distribution.log_prob(torch.tensor(response)))
        entropies.append(distribution.entropy())
    log_probs = torch.cat(log_probs)
    cases.objective(log_probs, torch.cat(entropies), torch.arange(len(log_probs))).backward()
    gradients = {key: weight.grad for key, weight in model.named_parameters() if not is_in_tower(key)}
    gradients = {key.replace("language_model.", ""): gradient for key, gradient in gradients.items()}
    torch.testing.assert_close(result["outputs"], log_probs, atol=2e-5, rtol=0)
    checks.assert_slices_match([result["gradients"]], gradients, atol=5e-6)


@pytest.mark.parametrize("name", ["qwen3_vl", "qwen3_5"])
def test_decoding_goes_on_from_an_image_also_after_a_preemption(folder, name, monkeypatch):
    monkeypatch.setattr(Scheduler, "_blocks_reserved", Scheduler._blocks_needed)  # so that admission holds none back
    path = folder / name
    actor = build_actor(path)
    prompts = [cut_after_image(actor, path, PROMPTS[3], more_tokens) for more_tokens in (1, 3)]
    monkeypatch.setattr(HybridEngine, "_affordable_cache", lambda *_: CacheCapacity(num_blocks=10, num_states=4))
    engine = HybridEngine(actor, 1, 0.1, max_num_seqs=4, max_num_batched_tokens=200)
    rollout = engine.generate([ids for ids, _ in prompts], SamplingParams(2, 40))
    assert rollout.preemptions
    trainers = actor.log_probs(rollout.groups)
    torch.testing.assert_close(rollout.log_probs, torch.cat(trainers), atol=2e-5, rtol=0)

    model = vision.load(path)
    responses = [
        (inputs, ids) for (_, inputs), group in zip(prompts, rollout.groups, strict=True) for ids in group.responses
    ]
    for (inputs, ids), found in zip(responses, trainers, strict=True):
        # Transformers refuses a placeholder that has no image, and a random model may sample one.
        text = list(takewhile(lambda token: token != model.config.image_token_id, ids))
        torch.testing.assert_close(found[: len(text)], vision.log_probs(model, inputs, text), atol=2e-5, rtol=0)


def test_a_response_may_hold_the_placeholder(folder):
    actor = build_actor(folder / "qwen")
    placeholder = actor.pretrained.whole_config.image_token_id
    model = vision.load(folder / "qwen")
    (found,) = actor.log_probs([Group(actor.encode(*PROMPTS[5]), [[placeholder, 20]])])
    wanted = vision.log_probs(model, vision.inputs_for(folder / "qwen", *PROMPTS[5]), [placeholder, 20])
    torch.testing.assert_close(found, wanted, atol=2e-5, rtol=0)


def test_features_stay_for_their_step_and_then_are_evicted(folder, monkeypatch):
    monkeypatch.setattr(tower, "_CACHE_BYTES", 0)
    actor = build_actor(folder / "qwen")
    runs = []
    for step, number in ((1, 0), (1, 1), (1, 0), (2, 1), (2, 0)):
        monkeypatch.setattr(activity, "step", step)
        actor.log_probs([Group(actor.encode(*PROMPTS[number]), RESPONSES)])
        runs.append(actor.pretrained.tower(actor.dtype).runs)
    assert runs == [1, 2, 2, 2, 3]


def test_both_of_qwens_ways_to_name_tensors_and_its_flat_config(folder, tmp_path):
    config = json.loads((folder / "qwen/config.json").read_text())
    text = config.pop("text_config")
    rope = {
        "rope_theta": 50.0,
        "rope_scaling": {"type": "mrope", "mrope_section": text.pop("rope_parameters")["mrope_section"]},
    }
    copy = edit_model(folder / "qwen", tmp_path / "model")
    (copy / "config.json").write_text(json.dumps(text | rope | config))
    stored = oracle.stored_tensors(copy)
    assert "model.norm.weight" in stored
    renamed = {
        f"model.{key}" if key.startswith("visual") else key.replace("model.", "model.language_model."): tensor
        for key, tensor in stored.items()
    }
    save_file(renamed, copy / "model.safetensors")
    result = vision.look(copy, Layout(), folder=tmp_path)
    torch.testing.assert_close(result["log_probs"], vision.expected(folder / "qwen")[1], atol=2e-5, rtol=0)
    assert oracle.stored_tensors(tmp_path / "after").keys() == renamed.keys()


def test_a_checkpoint_that_lacks_part_of_its_tower_is_refused(folder, tmp_path):
    with pytest.raises(UserError, match=r"lacks visual\.merger\.ln_q\.weight"):
        build_actor(edit_model(folder / "qwen", tmp_path / "model", lambda w: w.pop("visual.merger.ln_q.weight")))


@pytest.mark.parametrize("layout", ["tp2", "apart"])
def test_online_ppo_is_the_same_at_any_layout_and_its_checkpoint_exports(results, folder, layout):
    metrics, rollouts = results("ppo", layout)[0][:2]
    alone, rollouts_alone = results("ppo", "alone")[0][:2]
    assert rollouts == rollouts_alone and min(token for line in rollouts[0] for token in line["prompt_ids"]) >= 0
    for tag in ("actor/pg_loss", "actor/grad_norm", "critic/vf_loss", "actor/ref_kl", "val/score"):
        assert metrics[-1][tag] == pytest.approx(alone[-1][tag], rel=2e-3, abs=1e-6), tag
    assert max(line["training/rollout_probs_diff_max"] for line in metrics[1:]) < 1e-5
    export_checkpoint(str(folder / layout), str(folder / f"{layout}-export"), "actor", best=False)
    final, exported = (oracle.stored_tensors(folder / name) for name in (f"{layout}/model", f"{layout}-export"))
    assert final.keys() == exported.keys() and all(torch.equal(final[key], exported[key]) for key in final)


def test_a_paused_run_in_bf16_resumes_bit_for_bit(folder):
    more = "model.dtype=bfloat16", "actor.offload=true", "actor.recompute=true", "model.random_weights=true"
    unbroken = cases.run(settings(folder, "idefics", "ppo", "unbroken", *more))
    cases.one_step(settings(folder, "idefics", "ppo", "paused", *more))
    assert cases.run(settings(folder, "idefics", "ppo", "paused", *more))[1] == unbroken[1]
    first, other = (oracle.stored_tensors(folder / name / "model") for name in ("unbroken", "paused"))
    assert all(torch.equal(first[key], other[key]) for key in first) and vision.load(folder / "paused/model")


@pytest.mark.parametrize("task", ["dpo", "sft"])
def test_the_other_tasks_learn(folder, task):
    more = [f"data.cache_dir={folder}/dpo-cache"] if task == "dpo" else []
    metrics = cases.run(settings(folder, "qwen", task, task, *more))[0]
    tag = "val/loss" if task == "dpo" else "val/nll"
    assert metrics[-1][tag] < metrics[0][tag]


@pytest.mark.parametrize("name", [*FAMILIES, "qwen3_vl"])
def test_peft_loads_an_adapter_onto_the_language_model_alone(folder, name, tmp_path):
    from peft import PeftModel

    adapter = lora.save_random(folder / name, tmp_path / "adapter")
    source = Adapted(Pretrained(folder / name), LoRAConfig(adapter_path=str(adapter)), "actor.lora", seed=0)
    actor = Actor(source, Layout(), torch.float32, 96)
    actor.save_pretrained(tmp_path / "merged")
    with_peft = PeftModel.from_pretrained(vision.load(folder / name), adapter).get_base_model()
    inputs = vision.inputs_for(folder / name, *PROMPTS[0])
    expected = vision.log_probs(with_peft, inputs, RESPONSES[0])
    merged = vision.log_probs(vision.load(tmp_path / "merged"), inputs, RESPONSES[0])
    torch.testing.assert_close(merged, expected, atol=2e-5, rtol=0)
    (unmerged,) = actor.log_probs([Group(actor.encode(*PROMPTS[0]), RESPONSES[:1])])
    torch.testing.assert_close(unmerged, expected, atol=2e-5, rtol=0)
    assert not torch.allclose(vision.log_probs(vision.load(folder / name), inputs, RESPONSES[0]), expected, atol=1e-3)
    assert sum("lora_" in key for key, _ in with_peft.named_parameters()) == len(oracle.stored_tensors(adapter))


def test_the_planner_reads_the_published_config(shared_data):
    source = Pretrained(shared_data / "model_configs/Qwen2.5-VL-3B-Instruct", config_only=True)
    assert WeightMap(source.architecture).num_elements == 3_085_938_688  # its language model is Qwen2.5-3B's


@pytest.mark.parametrize(("name", "deepstack_layers"), [("Qwen3-VL-8B-Instruct", 3), ("Qwen3.5-35B-A3B", 0)])
def test_a_published_qwen3_has_its_whole_tower_and_a_token_for_32_by_32_pixels(
    shared_data, folder, tmp_path, name, deepstack_layers
):
    shutil.copy(shared_data / "model_configs" / name / "config.json", tmp_path)
    for file in (folder / "qwen3_vl").glob("tokenizer*"):
        shutil.copy(file, tmp_path)
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(QWEN3_PROCESSOR))
    source = Pretrained(tmp_path)
    with torch.device("meta"):
        whole_tower = AutoModel.from_config(source.whole_config.vision_config)
    assert source.tower_tensors == {f"tower.visual.{key}": t.shape for key, t in whole_tower.state_dict().items()}
    assert source.vision.num_deepstack_layers == deepstack_layers
    assert source.vision.codec.placeholders_for(640, 480).grid == (15, 20)
    smaller = Pretrained(tmp_path, processor_kwargs={"max_pixels": 100 * 32 * 32})
    assert smaller.vision.codec.placeholders_for(1000, 1000).grid == (10, 10)


@templates.needs_trl
@pytest.mark.parametrize("name", ["qwen3_vl", "qwen3_5_think", "qwen3_5_nothink", "qwen3"])
def test_a_conversation_without_images_is_written_as_for_a_text_model(folder, tmp_path, name):
    """The last is a text model's template, which a model that was tuned on text may have come with."""
    template = templates.real_template(name)
    copy = edit_model(folder / "qwen3_5", tmp_path / "model")
    (copy / "chat_template.jinja").write_text(template)
    call = {"type": "function", "function": {"name": "probe", "arguments": {"probe_key": "w9"}}}
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Look it up."},
        {"role": "assistant", "content": "", "reasoning_content": "I need the tool.", "tool_calls": [call]},
        {"role": "tool", "content": "Found."},
        {"role": "assistant", "content": "Done.", "reasoning_content": "That is all."},
    ]
    ours = ChatTemplate.of(Pretrained(copy).tokenizer)
    variables = {"tools": [PROBE_TOOL], "enable_thinking": False}
    for length in (2, 3, 4, 5):
        options = {"add_generation_prompt": length % 2 == 0}
        wanted = make_tokenizer().apply_chat_template(
            messages[:length], chat_template=template, tokenize=False, **options, **variables
        )
        assert ours.render(messages[:length], variables, **options) == wanted
    if name != "qwen3":
        with_image = ours.render([{"role": "user", "content": "A<image>B"}], add_generation_prompt=True)
        assert "A<|vision_start|><|image_pad|><|vision_end|>B" in with_image


def test_a_model_without_its_image_processor_trains_on_text_and_refuses_images(folder, zoo, tmp_path):
    copy = edit_model(folder / "qwen3_5", tmp_path / "model")
    (copy / "preprocessor_config.json").unlink()
    on_text = f"data.train_files={zoo}/rankings_train.jsonl", "data.val_files=null", "trainer.total_steps=1"
    cases.run(settings(folder, copy, "sft", tmp_path / "run", *on_text))
    source, trained = oracle.stored_tensors(copy), oracle.stored_tensors(tmp_path / "run/model")
    assert all(torch.equal(source[key], trained[key]) == is_in_tower(key) for key in source)
    with pytest.raises(UserError, match=r"rows\.parquet, row 1: image 1: .* has no preprocessor_config\.json"):
        cases.run(settings(folder, copy, "sft", tmp_path / "refused"))
    with pytest.raises(UserError, match=r"processor_kwargs cannot be applied: .* has no preprocessor_config\.json"):
        Pretrained(copy, processor_kwargs={"max_pixels": 640})


def test_a_key_for_deepstack_counts_only_where_the_tower_has_it(folder, tmp_path):
    tower_config = json.loads((folder / "qwen3_5/config.json").read_text())["vision_config"]
    copy = edit_model(
        folder / "qwen3_5", tmp_path / "model", vision_config=tower_config | {"deepstack_visual_indexes": [0]}
    )
    assert Pretrained(copy).vision.num_deepstack_layers == 0


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"prompt": "<video> w10", "videos": ["clip.mp4"]}, "'videos'.*only text and images are read"),
        ({"prompt": [{"role": "user", "content": [{"type": "video", "video": "clip.mp4"}]}]}, "part of type 'video'"),
    ],
)
def test_videos_are_refused(folder, tmp_path, row, message):
    rows = write_rows(tmp_path / "rows.jsonl", [row | {"response": "w20"}])
    with pytest.raises(UserError, match=message):
        cases.run(settings(folder, "qwen3_vl", "sft", tmp_path / "run", f"data.train_files={rows}"))


def test_offline_ppo_caches_the_reference_by_image(folder):
    metrics = cases.run(settings(folder, "idefics", "offline_ppo", "offline"))[0]
    assert metrics[-1]["val/preference_accuracy"] > 0.5 and abs(metrics[1]["actor/log_ratio"]) < 1e-6
    rows = pq.read_table(folder / "rows.parquet").to_pylist()
    rows[0]["images"][0]["bytes"] = as_bytes(picture(9))
    pq.write_table(pa.Table.from_pylist(rows), folder / "other.parquet")
    cases.run(settings(folder, "idefics", "offline_ppo", "other", f"data.train_files={folder}/other.parquet"))
    assert len(list(folder.glob("cache/reference/*"))) == 2


@pytest.mark.parametrize("name", [*FAMILIES, "qwen3_vl"])
def test_a_reward_model_learns_from_images_and_then_scores_and_is_the_critic(folder, name):
    kwargs = "{max_pixels:640}" if name.startswith("qwen") else "{do_image_splitting:false}"
    processor_override = f"model.processor_kwargs={kwargs}"
    metrics = cases.run(settings(folder, name, "reward_model", f"{name}-rm", processor_override))[0]
    assert metrics[-1]["val/loss"] < metrics[0]["val/loss"]
    trained = folder / f"{name}-rm/model"
    more = f"reward.model.path={trained}", f"critic.model.path={trained}", "reward.function=null", processor_override
    rollouts = cases.run(settings(folder, name, "ppo", f"{name}-scored", *more, "data.shuffle=false"))[1]

    body = vision.AutoModelForImageTextToText.from_pretrained(trained)
    head = oracle.stored_tensors(trained)["score.weight"][0]
    role = build_reward_model(trained)
    for line in rollouts[0]:
        inputs = vision.inputs_for(trained, *PROMPTS[line["group"]])  # with the processor as the export has it
        assert inputs["input_ids"][0].tolist() == line["prompt_ids"]
        ids = [*role.pretrained.tokenizer.encode(line["response"], add_special_tokens=False), 2]
        hidden = body.model(**vision.continued(body, inputs, ids)).last_hidden_state[0, -1]
        assert line["score"] == pytest.approx((hidden @ head).item(), abs=1e-5)
    if name == "idefics":
        assert not AutoProcessor.from_pretrained(trained).image_processor.do_image_splitting


def test_models_that_cannot_take_the_images_are_refused(folder, zoo):
    for more, message in [
        (f"critic.model.path={folder}/idefics", "vocabulary is not the actor's|does not read images"),
        (f"model.path={zoo}/llama", "rows.parquet, row 1: the prompt has images, and the model reads only text"),
        ("model.processor_kwargs={max_pixel:1}", "has no max_pixel. Choose from"),
    ]:
        with pytest.raises(UserError, match=message):
            cases.run(settings(folder, "qwen", "ppo", "refused", more))
