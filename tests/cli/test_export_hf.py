"""`dist-ckpt export --format hf`, opened by transformers and PEFT, and compared with what they write."""

import json
import os
import threading

import lightning.pytorch as pl
import peft
import pytest
import torch
import transformers as hf
from safetensors.torch import load_file
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import apply_activation_checkpointing
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torchao.quantization import Int8WeightOnlyConfig, quantize_

from dist_ckpt import Checkpointer, ElasticDataLoader
from dist_ckpt.integrations.lightning import ElasticCheckpoint
from tests.state.jobs import mlp, restore, save
from tests.support.commands import dist_ckpt
from tests.support.ranks import run_ranks
from tests.support.training import assert_same

SMALL = {"vocab_size": 40, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
TOKENS = torch.tensor([[3, 1, 4, 1, 5]])


def llama(**settings):
    torch.manual_seed(0)
    return hf.LlamaForCausalLM(hf.LlamaConfig(**{**SMALL, "tie_word_embeddings": True, **settings}))


def export(run, out, *words):
    ran = dist_ckpt("export", run, out, "--format", "hf", *words)
    assert ran.code == 0, ran.err
    return ran


def refusal(run, out, *words):
    ran = dist_ckpt("export", run, out, "--format", "hf", *words)
    assert ran.code == 2, ran.err
    return " ".join(ran.err.split())


def assert_opens_as(folder, model):
    architecture = getattr(hf, json.loads((folder / "config.json").read_text())["architectures"][0])
    opened, found = architecture.from_pretrained(folder, output_loading_info=True)
    assert architecture is type(model) and not any(found.values()), found
    assert_same(dict(opened.state_dict()), dict(model.state_dict()))
    return opened


MODELS = {
    "llama": llama,
    "bert": lambda: hf.BertForMaskedLM(hf.BertConfig(**SMALL)),
    "t5": lambda: hf.T5ForConditionalGeneration(hf.T5Config(vocab_size=40, d_model=8, d_ff=8, d_kv=4, num_layers=1)),
    "mixtral": lambda: hf.MixtralForCausalLM(hf.MixtralConfig(**SMALL, num_key_value_heads=2, num_local_experts=3)),
    "vit": lambda: hf.ViTForImageClassification(hf.ViTConfig(**SMALL, image_size=8, patch_size=4, num_labels=3)),
}


@pytest.mark.parametrize("name", MODELS)
def test_the_folder_opens_and_has_the_configs_of_save_pretrained(run, tmp_path, name):
    model, out, theirs = MODELS[name](), tmp_path / "out", tmp_path / "theirs"
    if model.can_generate():
        model.generation_config.max_new_tokens = 7
    save(run, {"model": model})
    assert model.config.architectures is None  # saving changes nothing
    export(run, out, "--max-shard-size", "4kB")
    assert (out / "model.safetensors.index.json").exists()
    assert_opens_as(out, model)
    export(run, out, "--overwrite")
    model.save_pretrained(theirs, save_original_format=False)
    assert sorted(os.listdir(out)) == sorted(os.listdir(theirs))
    assert_same(load_file(out / "model.safetensors"), load_file(theirs / "model.safetensors"))
    for file in theirs.glob("*.json"):
        assert json.loads((out / file.name).read_text()) == json.loads(file.read_text())


def test_the_config_follows_the_cast_and_a_tie_that_it_does_not_know_is_copied(run, tmp_path):
    model = llama(tie_word_embeddings=False)
    model.lm_head.weight = model.model.embed_tokens.weight
    save(run, {"model": model})
    export(run, tmp_path / "out", "--dtype", "bf16")
    assert assert_opens_as(tmp_path / "out", model.bfloat16()).dtype == torch.bfloat16


def wrapped(model, how):
    layer = type(next(module for module in model.modules() if hasattr(module, "self_attn")))
    if how == "ddp":
        return torch.compile(nn.parallel.DistributedDataParallel(model))
    apply_activation_checkpointing(model, check_fn=lambda module: isinstance(module, layer))
    if how == "fsdp1":
        policy = ModuleWrapPolicy([layer])
        return FullyShardedDataParallel(
            model, auto_wrap_policy=policy, device_id=torch.device("cpu"), use_orig_params=True
        )
    mesh = init_device_mesh("cpu", (3,))
    for module in [one for one in model.modules() if isinstance(one, layer | hf.LlamaForCausalLM)][::-1]:
        fully_shard(module, mesh=mesh)
    return model if isinstance(model, hf.LlamaForCausalLM) else fully_shard(model, mesh=mesh)


def test_through_wrappers_and_with_configs_that_differ_between_ranks(tmp_path):
    ways = ("ddp", "fsdp1", "fsdp2")

    def tuned():
        return peft.get_peft_model(llama(), peft.LoraConfig(r=3, init_lora_weights=False, modules_to_save=["norm"]))

    def job(rank):
        for how in ways:
            save(tmp_path / how, {"model": wrapped(llama(local_rank=rank), how), "tuned": wrapped(tuned(), how)})

    run_ranks(3, job)
    tuned().save_pretrained(tmp_path / "theirs")
    for how in ways:
        export(tmp_path / how, tmp_path / f"{how}-out", "--rank", 2)
        assert assert_opens_as(tmp_path / f"{how}-out", llama()).config.local_rank == 2
        export(tmp_path / how, tmp_path / f"{how}-adapter", "--only", "tuned")
        assert_same_adapters(tmp_path / f"{how}-adapter", tmp_path / "theirs")
    restore(tmp_path / "fsdp2", {"model": llama(), "tuned": tuned()})


def test_models_inside_a_module_and_inside_a_wrapper(run, tmp_path):
    class App:
        def __init__(self):
            self.net = torch.compile(llama(num_hidden_layers=1))

        def state_dict(self):
            return {"weights": self.net.state_dict(), "epoch": 1}

        def load_state_dict(self, state):
            self.net.load_state_dict(state["weights"])

    student, teacher, app = llama(), llama(hidden_size=8), App()
    both = nn.ModuleDict({"student": torch.compile(student), "teacher": nn.Sequential(teacher), "head": mlp()})
    save(run, {"model": both, "app": app, "other": mlp()})
    assert "model/student, model/teacher.0" in refusal(run, tmp_path / "out")
    assert "other has no transformers" in refusal(run, tmp_path / "out", "--only", "other")
    for only, model in (("model/student", student), ("model.teacher", teacher), ("app", app.net._orig_mod)):
        export(run, tmp_path / "out", "--only", only, "--overwrite")
        assert_opens_as(tmp_path / "out", model)
    assert dist_ckpt("export", run, tmp_path / "head", "--only", "model/head").code == 0
    assert_same(load_file(tmp_path / "head/model.safetensors"), dict(both["head"].state_dict()))


def test_odd_and_secret_settings_cost_no_save_and_are_not_stored(run, tmp_path):
    secrets = {"token": "open-sesame", "origin": "https://me:open-sesame@example.invalid/model"}
    model = llama()
    vars(model.config).update(secrets, odd=object(), image_token="<image>", limit=float("inf"), text={"$": "\ud800"})
    save(run, {"model": model})
    assert b"open-sesame" not in b"".join(file.read_bytes() for file in tmp_path.glob("run/step-*/*"))
    assert "odd" in export(run, tmp_path / "out").err
    config = assert_opens_as(tmp_path / "out", model).config
    assert (config.image_token, config.limit, config.text) == ("<image>", float("inf"), {"$": "\ud800"})
    model.config.lock = threading.Lock()  # which cannot even be copied
    save(tmp_path / "locked", {"model": model})
    assert "could not be stored (TypeError)" in refusal(tmp_path / "locked", tmp_path / "none")


def test_the_config_is_no_part_of_the_state(run, tmp_path):
    model = llama()
    save(run, {"model": model})
    model.config.remark = "changed"
    save(tmp_path / "other", {"model": model})
    assert dist_ckpt("diff", run, tmp_path / "other").code == 0
    assert "%pretrained" not in dist_ckpt("inspect", run).out
    assert dist_ckpt("export", run, tmp_path / "state.pt", "--format", "torch").code == 0
    assert torch.load(tmp_path / "state.pt").keys() == {"model", "step"}


def test_a_checkpoint_without_a_config_names_the_way_out(run, tmp_path):
    save(run, {"model": mlp()})
    assert "model.config.save_pretrained" in refusal(run, tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = tmp_path_factory.mktemp("base")
    llama(tie_word_embeddings=False, attention_bias=True).save_pretrained(folder)
    return str(folder)


def stirred(model):
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += torch.randn_like(parameter) / 10
    return model.eval()


def assert_same_adapters(ours, theirs):
    def config(file):
        return {key: sorted(one) if isinstance(one, list) else one for key, one in json.loads(file.read_text()).items()}

    files = sorted(file.relative_to(theirs) for file in theirs.rglob("adapter_*"))
    assert sorted(file.relative_to(ours) for file in ours.rglob("*.*")) == files
    for file in files:
        read = config if file.suffix == ".json" else load_file
        assert_same(read(ours / file), read(theirs / file))


CAUSAL, TARGETS = {"task_type": "CAUSAL_LM"}, {"target_modules": ["q_proj", "v_proj"]}
ADAPTERS = {
    "lora": lambda: peft.LoraConfig(**CAUSAL),
    "no task": lambda: peft.LoraConfig(bias="lora_only", lora_bias=True),
    "all biases": lambda: peft.LoraConfig(**CAUSAL, bias="all"),
    "dora": lambda: peft.LoraConfig(**CAUSAL, use_dora=True, modules_to_save=["lm_head", "norm"]),
    "embeddings": lambda: peft.LoraConfig(**CAUSAL, target_modules=["embed_tokens", "q_proj"]),
    "pattern": lambda: peft.LoraConfig(**CAUSAL, target_modules=".*(lm_head|q_proj)"),
    "tokens": lambda: peft.LoraConfig(**CAUSAL, trainable_token_indices=[1, 3]),
    "adalora": lambda: peft.AdaLoraConfig(**CAUSAL, **TARGETS, total_step=9),
    "ia3": lambda: peft.IA3Config(**CAUSAL),
    "loha": lambda: peft.LoHaConfig(**CAUSAL, **TARGETS),
    "lokr": lambda: peft.LoKrConfig(**CAUSAL, **TARGETS),
    "oft": lambda: peft.OFTConfig(**CAUSAL, **TARGETS, oft_block_size=4),
    "hra": lambda: peft.HRAConfig(**CAUSAL, **TARGETS),
    "fourierft": lambda: peft.FourierFTConfig(**CAUSAL, **TARGETS, n_frequency=9),
    "ln tuning": lambda: peft.LNTuningConfig(**CAUSAL),
    "prompt": lambda: peft.PromptTuningConfig(**CAUSAL, num_virtual_tokens=3),
    "prefix": lambda: peft.PrefixTuningConfig(**CAUSAL, num_virtual_tokens=3),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ADAPTERS)
def test_an_adapter_is_what_save_pretrained_writes(run, tmp_path, base, name):
    model = stirred(peft.get_peft_model(hf.AutoModelForCausalLM.from_pretrained(base), ADAPTERS[name]()))
    save(run, {"model": model})
    export(run, tmp_path / "out")
    model.save_pretrained(tmp_path / "theirs")
    assert_same_adapters(tmp_path / "out", tmp_path / "theirs")
    auto = peft.AutoPeftModel if name == "no task" else peft.AutoPeftModelForCausalLM
    assert torch.equal(auto.from_pretrained(str(tmp_path / "out"))(TOKENS).logits, model(TOKENS).logits)


@pytest.mark.filterwarnings("ignore")
def test_several_adapters_on_a_resized_vocabulary_and_their_mean(run, tmp_path, base):
    inner = hf.AutoModelForCausalLM.from_pretrained(base)
    inner.resize_token_embeddings(44, mean_resizing=False)
    model = peft.get_peft_model(inner, peft.LoraConfig(**CAUSAL, init_lora_weights=False))
    model.add_adapter("second", peft.LoraConfig(**CAUSAL, r=2, target_modules=["o_proj"], modules_to_save=["norm"]))
    with Checkpointer(run, {"model": model}) as ckpt:
        ckpt.save(1)
        ckpt.save(2)
    export(run, tmp_path / "out")
    export(run, tmp_path / "out", "--average-last", 2, "--overwrite")
    for _ in range(2):  # only after a first call does PEFT know the second adapter's base model, and see the resize
        model.save_pretrained(tmp_path / "theirs")
    assert_same_adapters(tmp_path / "out", tmp_path / "theirs")
    assert "base_model.model.lm_head.weight" in load_file(tmp_path / "out/second/adapter_model.safetensors")


def test_an_adapter_added_by_transformers(run, tmp_path, base):
    model = hf.AutoModelForCausalLM.from_pretrained(base)
    model.add_adapter(peft.LoraConfig(**CAUSAL), "mine")
    save(run, {"model": stirred(model)})
    export(run, tmp_path / "out")
    opened = peft.PeftModel.from_pretrained(hf.AutoModelForCausalLM.from_pretrained(base), str(tmp_path / "out"))
    assert torch.equal(opened(TOKENS).logits, model(TOKENS).logits)


def test_what_from_pretrained_would_get_wrong_is_refused(run, tmp_path):
    outer = llama()
    outer.model = peft.get_peft_model(outer.model, peft.LoraConfig(**TARGETS))
    computed = peft.get_peft_model(llama(), peft.VeraConfig(**TARGETS, r=2))
    save(run, {"model": outer, "computed": computed, "plain": llama()})
    assert "--only model/model" in refusal(run, tmp_path / "out")
    assert "save_pretrained" in refusal(run, tmp_path / "out", "--only", "computed")
    export(run, tmp_path / "out", "--only", "model/model")
    assert "holds an adapter" in refusal(run, tmp_path / "out", "--only", "plain", "--overwrite")


@pytest.mark.filterwarnings("ignore")
def test_a_model_inside_a_lightning_module(run, tmp_path):
    class Task(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.net, self.head = llama(), mlp()

        def training_step(self, batch, index):
            return self.net(batch, labels=batch).loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    task, quiet = Task(), {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = pl.Trainer(max_steps=2, accelerator="cpu", callbacks=[ElasticCheckpoint(run, every_steps=1)], **quiet)
    trainer.fit(task, ElasticDataLoader(TOKENS.repeat(8, 1), 2))
    assert "left out: head.0.weight" in " ".join(export(run, tmp_path / "out").err.split())
    assert_opens_as(tmp_path / "out", task.net)


def test_packed_weights_are_refused_but_an_adapter_on_them_is_not(run, tmp_path):
    model, tuned = llama(), peft.get_peft_model(llama(), peft.LoraConfig())
    for one in (model, tuned):
        quantize_(one, Int8WeightOnlyConfig(), lambda module, name: name.endswith("up_proj"))
    layer = model.model.layers[0].mlp.up_proj
    with Checkpointer(run, {"model": model, "tuned": tuned}) as ckpt:
        ckpt.save(1)
        ckpt.save(2)
        layer.weight.scale.mul_(2)
        ckpt.save(3)
    assert "tensor subclasses" in refusal(run, tmp_path / "out")
    export(run, tmp_path / "adapter", "--only", "tuned", "--average-last", 3)
    assert dist_ckpt("export", run, tmp_path / "frozen", "--average-last", 2, "--step", 2).code == 0
    assert "is quantized" in dist_ckpt("export", run, tmp_path / "changed", "--average-last", 2).err
