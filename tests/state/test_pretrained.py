"""Published models, whose input and output embeddings are tied. They are downloaded from Hugging Face."""

import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from xxhash import xxh3_64_hexdigest

from dist_ckpt import ElasticDataLoader
from tests.state.jobs import restore, save
from tests.support.commands import dist_ckpt
from tests.support.ranks import run_ranks
from tests.support.training import seed_all, whole

pytestmark = pytest.mark.slow

PROMPT = torch.tensor([[464, 2068, 7586, 21831, 18045]])


def download(model):
    """The model's folder. Another process downloads it, since ranks are forked from this one."""
    script = (
        "from huggingface_hub import hf_hub_download as get\n"
        f"for name in ('config.json', 'model.safetensors'): path = get({model!r}, name)\n"
        "print(path.rpartition('/')[0])"
    )
    return subprocess.run([sys.executable, "-c", script], check=True, stdout=subprocess.PIPE, text=True).stdout.strip()


@pytest.fixture(scope="module")
def pretrained():
    return download("distilbert/distilgpt2")


def digest(tensor):
    """Of every bit of the whole tensor. It makes no copies, which at this size take seconds."""
    full = tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
    return xxh3_64_hexdigest(full.detach().contiguous().numpy())


class FineTuning:
    def __init__(self, load, seed):
        seed_all(seed + dist.get_rank())
        self.model = model = load().train()
        model.unused = torch.nn.Parameter(torch.full((5,), float(seed)))
        model.transformer.h[:4].requires_grad_(False)
        mesh = init_device_mesh("cpu", (dist.get_world_size(),))
        for module in (*model.transformer.h, model):
            fully_shard(module, mesh=mesh)
        self.optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
        self.loader = ElasticDataLoader(torch.arange(48 * 8).view(48, 8) * 97 % 50257, 6)
        self.state = {"model": model, "optimizer": self.optimizer, "data": self.loader}

    def train(self, steps):
        losses = []
        for _, batch in zip(range(steps), self.loader, strict=False):
            loss = self.model(batch, labels=batch).loss
            loss.backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
            losses.append(loss.item())
        return losses

    def digests(self):
        named = dict(self.model.state_dict())
        for name, parameter in self.model.named_parameters():
            named |= {f"{name}/{key}": value for key, value in self.optimizer.state.get(parameter, {}).items()}
        return {name: digest(tensor) for name, tensor in named.items()}


def test_fine_tuning_resumes_reshards_and_exports(run, tmp_path, pretrained):
    from transformers import GPT2LMHeadModel

    def load():
        return GPT2LMHeadModel.from_pretrained(pretrained)

    def uninterrupted(rank):
        job = FineTuning(load, 0)
        job.train(2)
        save(run, job.state, 2)
        at_save, weights = job.digests(), whole(job.model.state_dict())
        if rank == 0:
            plain = load()
            plain.load_state_dict(weights, strict=False)
            torch.save(plain(PROMPT).logits, tmp_path / "logits.pt")
        del weights
        return at_save, job.train(2), job.digests()

    def resume(rank, steps):
        job = FineTuning(load, 9)
        restore(run, job.state)
        assert job.model.lm_head.weight is job.model.transformer.wte.weight
        return job.digests(), job.train(steps), steps and job.digests()

    def exported(rank):
        logits = GPT2LMHeadModel.from_pretrained(tmp_path / "export")(PROMPT).logits
        assert torch.equal(logits, torch.load(tmp_path / "logits.pt"))
        assert not torch.equal(logits, load()(PROMPT).logits)

    expected = run_ranks(3, uninterrupted, timeout=500)
    at_save = expected[0][0]
    assert "transformer.wte.weight/exp_avg" in at_save
    assert not [name for name in at_save if name.startswith(("unused/", "transformer.h.0.ln_1.weight/"))]
    assert run_ranks(3, resume, 2, timeout=500) == expected
    assert run_ranks(2, resume, 0, timeout=500)[0][0] == at_save
    assert dist_ckpt("export", run, tmp_path / "export", "--format", "hf").code == 0
    run_ranks(1, exported)


@pytest.mark.parametrize(
    ("name", "auto_class"),
    [("openai-community/gpt2", "AutoModelForCausalLM"), ("google-t5/t5-small", "AutoModelForSeq2SeqLM")],
)
def test_a_step_under_fsdp2_is_exported_for_from_pretrained(run, tmp_path, name, auto_class):
    import transformers

    folder, out, auto = download(name), tmp_path / "export", getattr(transformers, auto_class)

    def train(rank):
        model, mesh = auto.from_pretrained(folder), init_device_mesh("cpu", (3,))
        blocks = [module for module in model.modules() if type(module).__name__ in model._no_split_modules]
        for module in (*blocks, model):
            fully_shard(module, mesh=mesh)
        before = digest(model.get_input_embeddings().weight)
        model(PROMPT + rank, labels=PROMPT + rank).loss.backward()
        torch.optim.SGD(model.parameters(), lr=1e-3).step()
        model.zero_grad()
        save(run, {"model": model})
        assert digest(model.get_input_embeddings().weight) != before
        weights = {key: digest(tensor) for key, tensor in model.state_dict().items()}
        with torch.no_grad():
            return weights, digest(model(PROMPT, labels=PROMPT).logits)

    def reopen(rank):
        model, found = auto.from_pretrained(out, output_loading_info=True)
        assert not any(found.values()), found
        assert model.config.architectures == [type(model).__name__]
        assert model.get_input_embeddings().weight is model.get_output_embeddings().weight
        weights = {key: digest(tensor) for key, tensor in model.state_dict().items()}
        with torch.no_grad():
            return weights, digest(model(PROMPT, labels=PROMPT).logits)

    trained = run_ranks(3, train, timeout=500)[0]
    assert dist_ckpt("export", run, out, "--format", "hf", "--max-shard-size", "200MB").code == 0
    assert run_ranks(1, reopen, timeout=500)[0] == trained
