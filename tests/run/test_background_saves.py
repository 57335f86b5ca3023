"""Checkpoints that are written while training goes on."""

import errno
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest

from megarlhf import UserError
from megarlhf.run import checkpoints
from megarlhf.run.task_runner import TaskRunner
from tests.support.small_run import contents_of, copy_inputs, steps_saved, train_in

EVERY_OTHER = "trainer.save_freq=2 trainer.keep_checkpoints=null"


@pytest.fixture
def slow_disk(monkeypatch):
    """A background save writes nothing until the next step has changed the weights. Yields what was saved by then."""
    step_is_over = threading.Event()
    seen = []
    write, step = checkpoints.write_chunks, TaskRunner.step

    def late_write(*arguments):
        assert step_is_over.wait(60), "training waited for the save"
        write(*arguments)

    def noted_step(runner, number):
        batch = step(runner, number)
        if number == 3:
            seen.append(steps_saved(Path("run")))
            step_is_over.set()
        return batch

    monkeypatch.setattr(checkpoints, "write_chunks", late_write)
    monkeypatch.setattr(TaskRunner, "step", noted_step)
    return seen


def test_it_holds_its_own_steps_state_and_appears_only_when_it_is_whole(tmp_path, slow_disk):
    folders = [copy_inputs(tmp_path / name) for name in ("background", "foreground")]
    train_in(folders[0], EVERY_OTHER)
    train_in(folders[1], f"{EVERY_OTHER} trainer.async_save=false")
    assert slow_disk == [[], [2]]
    shards = [
        {name: content for name, content in contents_of(folder / "run/checkpoints").items() if ".distcp" in name}
        for folder in folders
    ]
    assert len(shards[0]) == 4 and shards[0] == shards[1]


def test_a_step_that_fails_lets_it_finish(tmp_path, slow_disk, monkeypatch):
    step = TaskRunner.step

    def failing_step(runner, number):
        batch = step(runner, number)
        assert number < 3, "on purpose"
        return batch

    monkeypatch.setattr(TaskRunner, "step", failing_step)
    with pytest.raises(AssertionError, match="on purpose"):
        train_in(copy_inputs(tmp_path), EVERY_OTHER)
    assert steps_saved(tmp_path / "run") == [2]


def test_its_failure_ends_the_run_and_leaves_nothing_of_it(tmp_path, monkeypatch):
    def full_disk(folder, *arguments):
        (folder / "half").touch()
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(checkpoints, "write_chunks", full_disk)
    with pytest.raises(UserError, match=r"checkpoint of step 2 cannot be written.*No space left.*starts again"):
        train_in(copy_inputs(tmp_path), EVERY_OTHER)
    assert not list((tmp_path / "run").glob("checkpoints/*"))
    assert not [thread for thread in threading.enumerate() if thread.name == "save"]


@pytest.mark.parametrize("measure", ["psutil.virtual_memory", "proclimits.get_memory_budget"], ids=["node", "job"])
def test_without_room_for_its_copy_training_waits_for_it(tmp_path, slow_disk, monkeypatch, measure):
    monkeypatch.setattr(measure, lambda: SimpleNamespace(available=1000))
    train_in(copy_inputs(tmp_path), EVERY_OTHER)
    assert slow_disk == [[2]]
