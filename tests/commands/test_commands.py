"""The commands as users type them."""

import os
import shutil
import subprocess
import sys

import pytest
from transformers import AutoTokenizer

from tests.support import oracle
from tests.support.cases import read_lines
from tests.support.launch import ROOT, torchrun
from tests.support.models import SMOLLM, save_model, write_rows
from tests.support.processes import python


@pytest.mark.slow
def test_the_qwen7b_recipe_runs_on_eight_ranks(shared_data, tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(SMOLLM)
    model = save_model(tmp_path / "qwen", "qwen2", tokenizer=tokenizer, vocab_size=49200, max_position_embeddings=4096)
    data = tmp_path / "gsm8k.jsonl"
    data.write_text("".join((shared_data / "gsm8k/train.jsonl").read_text().splitlines(keepends=True)[:64]))
    sizes = "data.train_batch_size=8 actor.ppo_mini_batch_size=4 data.max_response_length=8 trainer.total_steps=2"
    files = f"model.path={model}", f"data.train_files={data}"
    status, output = torchrun(8, ROOT / "launch/train.py", "+experiment=qwen7b", *files, *sizes.split(), cwd=tmp_path)
    assert status == 0, output
    (folder,) = (tmp_path / "outputs").iterdir()
    metrics = read_lines(folder / "metrics.jsonl")
    assert [line["step"] for line in metrics] == [1, 2]
    assert (
        metrics[1]["actor/grad_norm"] > 0 and metrics[1]["reshard/bytes"] == 0 < metrics[1]["reshard/full_gather_bytes"]
    )
    assert oracle.stored_tensors(folder / "model").keys() == oracle.stored_tensors(model).keys()
    assert output.count("The trained model is in") == 1 and "Warning" not in output


@pytest.mark.slow
def test_installed_from_a_wheel_it_learns_the_toy_task_in_any_folder(tmp_path):
    source, site, work = tmp_path / "source", tmp_path / "site", tmp_path / "my work"
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "outputs", "build", "*.egg-info"))
    install = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", site, source]
    subprocess.run(install, check=True)
    assert (site / "megarlhf/conf/experiment/tiny.yaml").exists() and (site / "bin/megarlhf").exists()
    work.mkdir()
    env = {"PYTHONPATH": str(site), "HF_HUB_OFFLINE": "1"}
    status, output = torchrun(
        2, "-m", "megarlhf", "train", "+experiment=tiny", "trainer.total_steps=20", cwd=work, env=env, fresh=True
    )
    assert status == 0, output
    (folder,) = (work / "outputs").iterdir()
    metrics = read_lines(folder / "metrics.jsonl")
    assert metrics[0]["val/score"] < 0.2 and metrics[-1]["val/score"] > 0.8
    assert str(site) in (folder / "config.yaml").read_text()
    assert "20/20" in output and "reward=" in output and "kl=" in output and "Warning" not in output
    oracle.load(folder / "model")


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("rollout.temprature=1", "Did you mean rollout.temperature?"),
        ("actor.parallel.tp=4", "Valid tp x pp: 1x1, 1x2, 2x1."),
        ("data.val_files=nowhere.jsonl", "data.val_files: nowhere.jsonl does not exist."),
        ("model.path=./gpt2", "Supported: deepseek_v3, gemma2, "),
    ],
)
def test_bad_input_gets_one_message_from_the_whole_job(tmp_path, override, message):
    (tmp_path / "gpt2").mkdir()
    (tmp_path / "gpt2/config.json").write_text('{"model_type": "gpt2"}')
    status, output = torchrun(2, ROOT / "launch/train.py", "+experiment=tiny", override, cwd=tmp_path)
    assert status != 0 and output.count("megarlhf: error:") == output.count(message) == 1, output
    assert "UserError" not in output and os.listdir(tmp_path) == ["gpt2"]


def test_help_lists_the_settings():
    output = subprocess.run(
        [sys.executable, "-m", "megarlhf", "train", "--help"], capture_output=True, text=True, cwd=ROOT
    )
    assert output.returncode == 0 and "algorithm.kl_ctrl.target_kl=0.1" in output.stdout


def test_a_reward_function_that_raises_on_one_rank_ends_the_job_with_its_traceback(tmp_path):
    (tmp_path / "judge.py").write_text("import os\ndef score(**given):\n    return 1 / (1 - int(os.environ['RANK']))\n")
    command = ROOT / "launch/train.py", "+experiment=tiny", "reward.function=judge.py:score"
    status, output = torchrun(2, *command, cwd=tmp_path, timeout=200)
    assert status != 0 and "ZeroDivisionError" in output and "test.jsonl, row 2" in output, output


def test_check_data_needs_no_weights_and_lists_every_problem(zoo, tmp_path):
    shutil.copytree(zoo / "llama", tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    good = {"q": "w10", "chosen": "w11 w12", "rejected": "w13"}
    write_rows(tmp_path / "a.jsonl", [good, good | {"chosen": "w13"}, good | {"chosen": True}, good | {"q": ""}])

    def check(*more):
        command = ["-m", "megarlhf", "check-data", "model.path=model", "data.train_files=a.jsonl"]
        return python(*command, "data.prompt_key=q", *more, cwd=tmp_path)

    status, report = check()
    for text in (
        "4 rows, 1 kept, 3 dropped",
        "Format: a prompt and a pair (TRL)",
        "1 of 4 rows in data.train_files compare only responses that are identical",
        "a.jsonl, row 3: column 'chosen' has true for a response",
        "a.jsonl, row 4: column 'q' is empty",
        "Response tokens            2       2       3       3       3",
        "Prompt, 7 tokens: '<s> <turn> user w10 </s> <turn> assistant'",
        "Response 0, distilled reward +0.82, 3 tokens: 'w11 w12 </s>'",
    ):
        assert text in report, report
    assert status == 2 and "data.skip_bad_rows=true" in report.partition("megarlhf: error:")[2]
    assert check("data.skip_bad_rows=true")[0] == 0
