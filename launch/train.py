"""A small GPT that can be killed at any moment, and resumed at any world size that divides its batch.

dist-ckpt resume runs/gpt --world-size 3 --allow-empty -- launch/train.py --steps 200
"""

import argparse
import math
import os
import pydoc_data.topics
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from dist_ckpt import Checkpointer, ElasticDataLoader


class GPT(nn.Module):
    def __init__(self, layers, width, context):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(256, width), nn.Embedding(context, width)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(width, 4, 4 * width, 0.1, "gelu", batch_first=True, norm_first=True)
            for _ in range(layers)
        )
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 256))

    def forward(self, tokens):
        hidden = self.tokens(tokens) + self.positions.weight
        mask = nn.Transformer.generate_square_subsequent_mask(tokens.shape[1], tokens.device)
        for block in self.blocks:
            hidden = block(hidden, mask, is_causal=True)
        return self.head(hidden)


def parse_arguments(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--location", default=os.environ.get("DIST_CKPT_RUN"), help="the run's folder or URL")
    parser.add_argument("--backup", default=os.environ.get("DIST_CKPT_BACKUP"), help="where to copy checkpoints")
    parser.add_argument("--local-dir", help="a folder on each node, such as /dev/shm/ckpt, to save to at every step")
    parser.add_argument("--text", type=Path, default=pydoc_data.topics.__file__, help="default: Python's help topics")
    parser.add_argument("--parallel", choices=["fsdp", "ddp"], default="fsdp")
    parser.add_argument("--timeout", type=float, default=60, help="seconds until a silent rank is lost; default: 60")
    defaults = {"steps": 200, "save-every": 50, "batch": 48, "workers": 0, "layers": 2, "width": 64, "context": 32}
    for name, default in defaults.items():
        parser.add_argument(f"--{name}", type=int, default=default, help=f"default: {default}")
    args = parser.parse_args(arguments)
    if not args.location or "RANK" not in os.environ:
        parser.error("start this with `dist-ckpt resume`, or with torchrun and --location")
    if not 0 < args.timeout < math.inf:
        parser.error("--timeout must be a positive number of seconds")
    if not args.text.is_file() or args.text.stat().st_size <= args.batch * args.context:
        parser.error(f"--text must be a file of more than {args.batch * args.context} bytes: one batch")
    return args


def train(args, observe=lambda step, model, batch, loss: None):
    """`observe` is called after the restore, with no batch or loss, and after every step."""
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if torch.cuda.is_available() else "cpu")
    if device.type == "cuda":
        torch.cuda.set_device(device)
    # A node that vanishes closes no connection, so the others wait out a timeout: this one in a training step, and
    # the Checkpointer's in a save. Both default to ten minutes or more.
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=timedelta(seconds=args.timeout))
    rank, world_size = dist.get_rank(), dist.get_world_size()

    torch.manual_seed(0)
    model = GPT(args.layers, args.width, args.context).to(device)
    torch.manual_seed(1 + rank)  # each rank has its own dropout
    if args.parallel == "fsdp":
        mesh = init_device_mesh(device.type, (world_size,))
        for module in [*model.blocks, model]:
            fully_shard(module, mesh=mesh)
    else:
        # Without this option DDP regroups its gradients after each job's first step, which changes the order of
        # the sums: a resumed run would differ in the last bits.
        model = nn.parallel.DistributedDataParallel(model, find_unused_parameters=True)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    scheduler = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / 10, 0.55 + 0.45 * math.cos(math.pi * step / max(1, args.steps)))
    )
    text = torch.frombuffer(bytearray(args.text.read_bytes()), dtype=torch.uint8)
    loader = ElasticDataLoader(text.unfold(0, args.context + 1, args.context), args.batch, num_workers=args.workers)

    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "data": loader}
    options = {"every_steps": args.save_every, "keep_last": 3, "backup_to": args.backup, "timeout": args.timeout}
    if args.local_dir:
        options |= {"local_dir": args.local_dir, "local_every_steps": 1}
    with Checkpointer(args.location, state, **options) as ckpt:
        restored = ckpt.restore()
        step = restored.step if restored else 0
        observe(step, model, None, None)
        while step < args.steps:
            for batch in loader:  # after a restore: the rest of that epoch
                batch = batch.to(device).long()
                loss = nn.functional.cross_entropy(model(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten())
                loss.backward()
                optimizer.step()
                optimizer.zero_grad()
                scheduler.step()
                step += 1
                observe(step, model, batch, loss)
                if rank == 0 and step % 10 == 0:
                    print(f"step {step}, {world_size} ranks, loss {loss.item():.4f}")
                if step == args.steps:
                    ckpt.save(step)
                    break
                ckpt.maybe_save(step)  # in the background when due; on SIGTERM, commits and exits
    dist.destroy_process_group()


if __name__ == "__main__":
    train(parse_arguments())
