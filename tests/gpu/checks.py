"""Every check, by name. Ranks that share a GPU train over gloo, since NCCL refuses them."""

from . import figures, frameworks, groups, memory, resume, tiers, undisturbed
from .runner import Check

CHECKS = {
    "fsdp": Check(resume.fsdp, ranks=3, bound=True, own_gpus=True),
    "fsdp-two-ranks": Check(resume.fsdp, ranks=2, backend="gloo"),
    "fsdp-bf16": Check(resume.fsdp_bf16, ranks=2, backend="gloo"),
    "fsdp-offload": Check(resume.fsdp_offload),
    "fsdp1": Check(resume.fsdp1, ranks=2, backend="gloo"),
    "fsdp1-offload": Check(resume.fsdp1_offload, ranks=2, backend="gloo", on_cpu=False),
    "ddp": Check(resume.ddp, ranks=2, backend="gloo"),
    "preemption": Check(resume.preemption, ranks=2, backend="gloo"),
    "step-counters": Check(resume.step_counters),
    "optimizers": Check(resume.optimizers),
    "other-device": Check(resume.other_device, ranks=2, backend="gloo"),
    "nodes": Check(tiers.nodes, ranks=2, backend="gloo"),
    "incremental": Check(tiers.incremental),
    "fallback": Check(memory.fallback),
    "other-store": Check(memory.other_store),
    "streams": Check(undisturbed.streams),
    "cuda-graph": Check(undisturbed.cuda_graph, on_cpu=False),
    "rnn-dropout": Check(undisturbed.rnn_dropout),
    "rnn-dropout-resume": Check(resume.rnn_dropout),
    "nccl-unused": Check(groups.nccl_unused, ranks=2),
    "gloo-beside-nccl": Check(groups.gloo_beside_nccl, bound=True),
    "trainer": Check(frameworks.trainer, needs=("transformers>=5.27", "peft"), seconds=120),
    "accelerate": Check(frameworks.accelerate, needs=("accelerate",), seconds=120),
    "lightning": Check(frameworks.lightning, needs=("lightning>=2.5",), seconds=120),
    "figures": Check(figures.measure, seconds=300),
}
