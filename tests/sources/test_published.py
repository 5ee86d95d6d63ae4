"""The published GPT-2 and T5 weights, from Hugging Face's cache into FSDP2 and back out. They are downloaded."""

import subprocess
import sys

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from dist_ckpt import Checkpointer, StateMismatchError
from tests.state.jobs import restore
from tests.support.commands import dist_ckpt
from tests.support.ranks import run_ranks

pytestmark = pytest.mark.slow

TOKENS = torch.tensor([[464, 2068, 7586, 21831, 18045, 625]])
MODELS = {
    "openai-community/gpt2": ("GPT2LMHeadModel", {"rename": {"": "transformer."}, "skip": "*.attn.bias"}),
    "google-t5/t5-small": ("T5ForConditionalGeneration", {"skip": "*.EncDecAttention.relative_attention_bias.*"}),
}


def download(name):
    """In another process, since ranks are forked from this one."""
    script = (
        "from huggingface_hub import hf_hub_download as get\n"
        f"for file in ('config.json', 'model.safetensors'): path = get({name!r}, file)\n"
        "print(path.rpartition('/')[0])"
    )
    return subprocess.run([sys.executable, "-c", script], check=True, stdout=subprocess.PIPE, text=True).stdout.strip()


@pytest.mark.parametrize("name", MODELS)
def test_published_weights_load_train_and_export(run, tmp_path, name):
    import transformers

    folder, cls, options = download(name), getattr(transformers, MODELS[name][0]), MODELS[name][1]

    def job(rank):
        with torch.device("meta"):
            model = cls(cls.config_class.from_pretrained(folder)).eval()
        blocks = [module for module in model.modules() if type(module).__name__.endswith("Block")]
        mesh = init_device_mesh("cpu", (3,))
        model.to_empty(device="cpu").tie_weights()
        for module in (*blocks, model):
            fully_shard(module, mesh=mesh)
        state = {"model": model, "optimizer": torch.optim.SGD(model.parameters(), lr=1e-3)}
        with pytest.raises(
            StateMismatchError, match="rename={'': 'transformer.'}" if "rename" in options else "also has"
        ):
            restore(run, state, source=folder)
        assert not restore(run, state, source=folder, **options).missing
        reference = cls.from_pretrained(folder).eval()
        expected = reference.state_dict()
        for key, tensor in model.state_dict().items():
            assert torch.equal(tensor.to_local(), expected[key].chunk(3)[rank]), key
        loss = model(TOKENS, labels=TOKENS).loss
        with torch.no_grad():
            torch.testing.assert_close(loss, reference(TOKENS, labels=TOKENS).loss)
        loss.backward()
        state["optimizer"].step()
        with Checkpointer(run, state) as ckpt:
            ckpt.save(1)
        trained = {key: tensor.full_tensor() for key, tensor in model.state_dict().items()}
        assert model(TOKENS, labels=TOKENS).loss < loss
        if rank == 0:
            assert dist_ckpt("export", run, tmp_path / "model", "--format", "hf").code == 0
            exported = cls.from_pretrained(tmp_path / "model").state_dict()
            torch.testing.assert_close(exported, trained, rtol=0, atol=0)

    run_ranks(3, job, timeout=500)
