"""Partial rollouts and background saves on GPUs, where a limit falls within a burst."""

from tests.support import cases, checks, gpu, partial
from tests.support.launch import on_one_cpu, on_ranks

pytestmark = gpu.MARKS


@gpu.needs_gpus(2)
def test_two_gpus_that_resume_from_a_background_save_sample_and_learn_as_one_cpu(tmp_path):
    world = partial.build_world(tmp_path)

    def settings(name, overrides=""):
        return partial.episode_settings(world, tmp_path / name, f"trainer.total_steps=3 {overrides}")

    expected = on_one_cpu({"run": (cases.run, settings("cpu"))})["run"]
    begun = settings("gpu", "actor.parallel.tp=2 actor.offload=true trainer.save_freq=1 trainer.total_steps=2")
    on_gpus = on_ranks(
        2,
        {
            "begun": (cases.run, begun),
            "cut": (partial.remove_checkpoint, tmp_path / "gpu", 2),
            "resumed": (cases.run, settings("gpu")),
        },
    )
    checks.assert_same_run(on_gpus["resumed"][0], expected)
    assert expected[0][0]["partial/unfinished_groups"] and any(line.get("partial/stale_tokens") for line in expected[0])
