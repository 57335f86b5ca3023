"""The simulated GPU refuses what a real one refuses. Without that, passing on it would mean nothing."""

import threading

import pytest
import torch
import torch.distributed as dist

from megarlhf.parallel.world import world
from tests.support import gpu
from tests.support.launch import on_ranks

pytestmark = [*gpu.MARKS, gpu.only_simulated("a test of the simulated device itself")]


def captured(work):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = work()
    return graph, result


def test_tensors_on_the_host_and_the_device_do_not_mix():
    with pytest.raises(RuntimeError, match="same device"):
        torch.ones(3, device="cuda") + torch.ones(3)
    with pytest.raises(TypeError, match="numpy"):
        torch.ones(3, device="cuda").numpy()


def test_a_tensor_whose_storage_is_away_cannot_be_read():
    tensor = torch.ones(3, device="cuda")
    tensor.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="illegal memory access"):
        tensor.sum()


def test_memory_that_was_never_written_is_nan():
    assert torch.empty(100, device="cuda").isnan().all()


def test_memory_is_counted_and_runs_out():
    before = torch.cuda.memory_allocated()
    tensor = torch.ones(1000, device="cuda")
    assert torch.cuda.memory_allocated() - before == 4096
    del tensor
    assert torch.cuda.memory_allocated() == before
    with pytest.raises(torch.OutOfMemoryError):
        torch.empty(torch.cuda.mem_get_info()[0] + 1, dtype=torch.uint8, device="cuda")


def test_a_rank_cannot_allocate_on_another_ranks_gpu():
    torch.ones(1, device="cuda")
    with pytest.raises(RuntimeError, match="another rank's GPU"):
        torch.ones(1, device="cuda:1")


@pytest.mark.parametrize(
    ("work", "waits"),
    [
        (lambda x: x.sum().item(), 1),
        (lambda x: x.tolist(), 1),
        (lambda x: x.nonzero(), 1),
        (lambda x: x[x > 0], 1),
        (lambda x: x.index_put_([x > 0], x.clone()), 1),
        (lambda x: torch.tensor([1, 2], device="cuda"), 1),
        (lambda x: torch.ones(2).pin_memory().to("cuda", non_blocking=True), 0),
        (lambda x: x.softmax(0).topk(2), 0),
    ],
)
def test_the_hosts_waits_are_reported(work, waits):
    values = torch.ones(4, device="cuda")
    with gpu.host_syncs() as lines:
        work(values)
    assert len(lines) == waits


def test_a_graph_computes_only_when_replayed_and_with_the_numbers_of_its_capture():
    total, step = torch.zeros(2, device="cuda"), 1
    graph, _ = captured(lambda: total.add_(step))
    assert total.tolist() == [0, 0]
    step = 100
    graph.replay()
    graph.replay()
    assert total.tolist() == [2, 2]


def test_a_capture_cannot_wait_for_the_device():
    values = torch.ones(2, device="cuda")
    with pytest.raises(RuntimeError, match="not permitted when stream is capturing"):
        captured(lambda: values.sum().item())


def test_a_graph_whose_input_has_moved_is_refused():
    values = torch.ones(2, device="cuda")
    graph, _ = captured(lambda: values * 2)
    for size in (0, 8):
        values.untyped_storage().resize_(size)
    with pytest.raises(RuntimeError, match="stale pointer"):
        graph.replay()


def test_a_new_thread_starts_on_the_first_gpu():
    seen = []
    with torch.cuda.device(1):
        thread = threading.Thread(target=lambda: seen.append(torch.cuda.current_device()))
        thread.start()
        thread.join()
    assert seen == [0]


def reduce_on_the_wrong_side():
    job, messages = world(), []
    for tensor, group in (torch.ones(2), None), (torch.ones(2, device=job.device), job.host_group):
        with pytest.raises(RuntimeError) as error:
            dist.all_reduce(tensor, group=group)
        messages.append(str(error.value))
    return messages


def send_before_receiving():
    """Gloo buffers the sends. Under NCCL, each rank's would wait for the other's receive."""
    job = world()
    sending = dist.isend(torch.ones(2, device=job.device), 1 - job.rank)
    dist.recv(torch.empty(2, device=job.device), 1 - job.rank)
    sending.wait()


def test_nccl_takes_only_device_tensors_and_gloo_only_host_tensors():
    for on_nccl, on_gloo in on_ranks(2, {"case": (reduce_on_the_wrong_side,)})["case"]:
        assert "device type cpu" in on_nccl and "gloo group" in on_gloo


def test_an_order_that_finishes_on_gloo_and_would_hang_on_nccl_fails():
    with pytest.raises(AssertionError, match="Under NCCL this would hang"):
        on_ranks(2, {"case": (send_before_receiving,)})
