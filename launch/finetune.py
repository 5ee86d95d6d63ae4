"""Fine-tunes a small pretrained language model with LoRA on streamed text. Kill it, and resume it at another size.

dist-ckpt resume runs/lora --world-size 2 --allow-empty -- launch/finetune.py --text 'corpus/*.jsonl'
dist-ckpt resume runs/lora --world-size 3
dist-ckpt export runs/lora adapter --format hf
"""

import argparse
import functools
import glob
import os
import pydoc_data.topics
from pathlib import Path

import datasets
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments, set_seed

from dist_ckpt import ElasticStream
from dist_ckpt.integrations.transformers import attach

FORMATS = {".jsonl": "json", ".parquet": "parquet"}


def parse_arguments(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--location", default=os.environ.get("DIST_CKPT_RUN"), help="the run's folder or URL")
    parser.add_argument("--backup", default=os.environ.get("DIST_CKPT_BACKUP"), help="where to copy checkpoints")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name on the Hub, or a folder")
    parser.add_argument("--text", nargs="+", help="jsonl or parquet files, or globs; default: Python's help topics")
    parser.add_argument("--column", default="text", help="the column that has the text; default: text")
    parser.add_argument("--learning-rate", type=float, default=1e-3, help="default: 0.001")
    defaults = {"steps": 200, "save-every": 50, "log-every": 10, "batch": 24, "micro-batch": 4, "context": 128}
    for name, default in defaults.items():
        parser.add_argument(f"--{name}", type=int, default=default, help=f"default: {default}")
    args = parser.parse_args(arguments)
    if not args.location:
        parser.error("start this with `dist-ckpt resume`, or pass --location")
    args.files = []
    for pattern in map(os.path.expanduser, args.text or ()):
        if not (files := [pattern] if os.path.isfile(pattern) else sorted(glob.glob(pattern))):
            parser.error(f"--text: there is no file {pattern}")
        args.files += files
    if args.files and {Path(file).suffix for file in args.files} not in [{suffix} for suffix in FORMATS]:
        parser.error("--text takes either .jsonl files or .parquet files")
    return args


def help_topics(column, lane, lanes):
    text = "\n\n".join(text for _, text in sorted(pydoc_data.topics.topics.items()))
    return [{column: paragraph} for paragraph in text.split("\n\n")[lane::lanes]]


def open_text(args):
    if not args.files:
        return functools.partial(help_topics, args.column)
    kind, files = FORMATS[Path(args.files[0]).suffix], list(map(glob.escape, args.files))
    return datasets.load_dataset(kind, data_files=files, split="train", streaming=True)


def tokenize(tokenizer, column, item):
    return [*tokenizer(item[column], verbose=False)["input_ids"], tokenizer.eos_token_id]


def train(args):
    has_gpu = torch.cuda.is_available()
    settings = TrainingArguments(  # this joins the ranks, so it comes before the stream
        max_steps=args.steps,
        learning_rate=args.learning_rate,
        lr_scheduler_type="cosine",
        warmup_steps=0.05,
        logging_steps=args.log_every,
        save_steps=args.save_every,
        save_total_limit=3,
        use_cpu=not has_gpu,
        ddp_backend="gloo" if "RANK" in os.environ and not has_gpu else None,
        disable_tqdm=True,
    )
    set_seed(settings.seed)
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    lora = LoraConfig(task_type="CAUSAL_LM", r=8, lora_alpha=16, lora_dropout=0.05)
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(args.model), lora)
    share = max(1, args.batch // settings.world_size)
    stream = ElasticStream(
        open_text(args),
        args.batch,
        micro_batch_size=max(size for size in range(1, max(1, args.micro_batch) + 1) if share % size == 0),
        shuffle_buffer=1000,
        transform=functools.partial(tokenize, tokenizer, args.column),
        pack_to=args.context,
    )
    trainer = Trainer(model, settings, train_dataset=stream)
    attach(trainer, args.location, backup_to=args.backup)
    trainer.train()
    trainer.accelerator.end_training()


if __name__ == "__main__":
    train(parse_arguments())
