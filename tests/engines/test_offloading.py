import pytest
import torch
import toy

import truestep
from truestep.engines import offloading
from truestep.engines.torch.engine import TorchEngine
from truestep.runs.checkpoints import list_checkpoints


@pytest.fixture
def fail_on_return(monkeypatch):
    """Raises the given error once, when the second storage is about to be filled again."""
    resize = torch.UntypedStorage.resize_

    def arm(error):
        returns = []

        def failing(storage, size):
            returns.extend([size] if size else [])
            if size and len(returns) == 2:
                raise error
            return resize(storage, size)

        monkeypatch.setattr(torch.UntypedStorage, "resize_", failing)

    return arm


def test_a_stop_signal_waits_until_all_tensors_are_back(fail_on_return):
    tensors = [torch.full((3,), number) for number in range(4)]
    fail_on_return(truestep.Interrupted("SIGTERM"))
    with pytest.raises(truestep.Interrupted), offloading.offloaded(tensors):
        assert not any(tensor.untyped_storage().nbytes() for tensor in tensors)
    assert all(tensor.untyped_storage().nbytes() for tensor in tensors)
    assert [tensor.tolist() for tensor in tensors] == [[number] * 3 for number in range(4)]


def test_tensors_that_nobody_waits_for_do_not_come_back():
    away = offloading.offloaded([tensor := torch.ones(3)])
    away.__enter__()
    del away
    assert not tensor.untyped_storage().nbytes()


def test_weights_that_did_not_come_back_are_not_saved(tiny_llama, tmp_path, monkeypatch, fail_on_return):
    calls, forward_backward = [], TorchEngine.forward_backward

    def offloading_in_step_2(engine, *arguments):
        if calls:
            fail_on_return(torch.OutOfMemoryError())
            with offloading.offloaded([torch.ones(1), torch.ones(1)]):
                pass
        calls.append(1)
        return forward_backward(engine, *arguments)

    monkeypatch.setattr(TorchEngine, "forward_backward", offloading_in_step_2)
    with pytest.raises(truestep.RunFailed, match="no longer fit"):
        toy.train(tiny_llama, tmp_path)
    assert not list_checkpoints(tmp_path, "step")
