"""Saves and restores respect what else the job does on the device."""

import torch
from torch import nn

from dist_ckpt import Checkpointer, ElasticDataLoader

from .resume import assert_equal


def streams(run, device):
    """A save sees the writes queued before it on any stream, and none after it. A restore outlasts queued writes."""
    api, is_gpu = torch.get_device_module(device), device.type == "cuda"
    shape = (2**12, 2**14) if is_gpu else (4, 16)
    tensors = {"dense": torch.zeros(shape, device=device), "transposed": torch.zeros(shape, device=device).T}
    side = api.Stream()

    def fill(value):
        for tensor in tensors.values():
            tensor.fill_(value)

    def fill_late(value):
        api.synchronize()
        with api.stream(side):
            if is_gpu:
                torch.cuda._sleep(10**9)  # clock cycles: about half a second
            fill(value)

    with Checkpointer(run, {"tensors": tensors}) as ckpt:
        # The first save allocates buffers, which takes long enough to hide a missing wait.
        for step, save in enumerate((ckpt.save_async, ckpt.save_async, ckpt.save), 1):
            fill_late(step)
            save(step)
            fill(-1)
            ckpt.wait()
            fill_late(-2)
            ckpt.restore(step, low_memory=step == 3)
            api.synchronize()
            for name, tensor in tensors.items():
                assert (tensor == step).all(), f"At step {step}, {name} holds {tensor.unique().tolist()}."


def cuda_graph(run, device):
    """A graph of a whole training step keeps addresses, so a rollback must leave every tensor where it is."""
    kinds = [(torch.optim.AdamW, {}), (torch.optim.AdamW, {"fused": True}), (torch.optim.NAdam, {})]
    for number, (kind, options) in enumerate(kinds):
        model = nn.Sequential(nn.Linear(16, 16), nn.Dropout(0.25)).to(device)
        optimizer = kind(model.parameters(), torch.tensor(0.01, device=device), capturable=True, **options)
        graph = _capture_step(model, optimizer, torch.ones(4, 16, device=device))
        with Checkpointer(f"{run}/{number}", {"model": model, "optimizer": optimizer}) as ckpt:
            ckpt.save_async(1)
            expected = _replay(graph, model, optimizer)
            for low_memory in (False, True):
                ckpt.restore(low_memory=low_memory)
                assert_equal(_replay(graph, model, optimizer), expected)


def _capture_step(model, optimizer, batch):
    def step():
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()

    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):  # torch asks for a warm-up on a side stream
        for _ in range(3):
            step()
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    return graph


def _replay(graph, model, optimizer):
    for _ in range(4):
        graph.replay()
    return [
        {name: tensor.detach().clone() for name, tensor in {"value": parameter, **optimizer.state[parameter]}.items()}
        for parameter in model.parameters()
    ]


def rnn_dropout(run, device):
    """cuDNN reseeds an RNN's dropout whenever the device's generator is written, even with its own state."""
    model, batch = nn.LSTM(8, 8, num_layers=2, dropout=0.5).to(device), torch.ones(4, 2, 8, device=device)

    def output_after(action):
        torch.manual_seed(0)
        model(batch)
        action()
        return model(batch)[0].detach()

    expected = output_after(lambda: None)
    batches = iter(ElasticDataLoader(torch.zeros(8, 2), 4))
    with Checkpointer(run, {"model": model}) as ckpt:
        actions = {
            "save": lambda: ckpt.save(1),
            "save_async": lambda: ckpt.save_async(2),
            "restore(rng=False)": lambda: ckpt.restore(rng=False),
            "loading a batch": lambda: next(batches),
        }
        disturbing = [name for name, action in actions.items() if not torch.equal(output_after(action), expected)]
    assert not disturbing, f"These changed the next dropout mask: {', '.join(disturbing)}."
