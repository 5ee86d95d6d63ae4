"""Run the benchmarks and print their tables."""

import tests.support.environment  # noqa: F401  # isort: skip

import argparse
import json
import logging
import os
import platform
import tempfile
import warnings

import torch

from benchmarks import goodput, incremental, messages, report, resources, scale, streams, timing, warm_start
from benchmarks.contenders import CONTENDERS
from tests.support import s3
from tests.support.ranks import RankGroup

RACES = (
    *("disk", "pause", "s3", "restart", "small", "replicated", "replicated_s3", "resharded", "throughput"),
    *("safetensors", "incremental", "incremental_s3"),
)
FIGURES = ("phases", "memory", "growth", "idle", "scale", "messages", "list", "streams", "goodput")
PAIR = ["dist_ckpt", "DCP"]


def on_ranks(size, function, *arguments):
    with RankGroup(size, function, *arguments, group_timeout=600) as group:
        return group.results(timeout=3600)


def race(part, folder, names, repeats, figures):
    if part == "incremental":
        table, figures[part] = on_ranks(2, incremental.race, folder, repeats)[0]
        return table
    if part.endswith("s3"):
        if s3.SERVER != "MinIO":
            print("\nSkipped: the s3 parts need `minio` on PATH (conda-forge: minio-server).")
            return {}
        with s3.s3_server(folder):
            if part == "s3":
                return on_ranks(2, timing.s3, "s3://bucket/bench", names, repeats)[0]
            if part == "incremental_s3":
                table, figures[part] = on_ranks(2, incremental.race, "s3://bucket/incremental", repeats)[0]
                return table
            sharers = [name for name in names if name in (*PAIR, "torchsnapshot")]
            results = on_ranks(4, timing.replicated_s3, "s3://bucket/replicated", sharers, repeats)
        figures["checkpoints fetched by 4 DDP ranks together"] = round(sum(share for _, share in results), 3)
        return results[0][0]
    if part == "safetensors":
        on_ranks(1, warm_start.write, folder)
        return on_ranks(2, warm_start.race, folder, repeats)[0]
    if part == "resharded":
        on_ranks(4, timing.save_for_resharding, folder, PAIR)
        results = on_ranks(3, timing.resharded, folder, PAIR, repeats)
        figures["bytes read for each byte needed, 4 to 3"] = round(max(ratio for _, ratio in results), 3)
        return results[0][0]
    chosen = {
        "disk": names,
        "pause": names,
        "restart": [name for name in names if name != "bare limit"],
        "throughput": [*PAIR, "DCP, tuned"],
    }.get(part, PAIR)
    return on_ranks(2, getattr(timing, part), folder, chosen, repeats)[0]


def measure(part, folder, repeats):
    if part == "phases":
        return on_ranks(2, resources.phases, folder, repeats)[0]
    if part == "memory":
        return on_ranks(2, resources.memory, folder)[0]
    if part == "growth":
        return [on_ranks(2, resources.growth, f"{folder}/{layers}", layers, repeats)[0] for layers in (5, 17, 58)]
    if part == "idle":
        return on_ranks(2, resources.idle_step, folder)[0]
    if part == "scale":
        return {size: scale.simulate(f"{folder}/{size}", size, repeats) for size in (64, 256, 1024)}
    if part == "messages":
        return messages.measure(folder)
    if part == "streams":
        return streams.measure(folder, repeats, on_ranks)
    if part == "goodput":
        with s3.s3_server(folder) as endpoint:
            return goodput.measure(endpoint, repeats)
    return scale.listing(folder, repeats)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(RACES + FIGURES)}; by default all")
    parser.add_argument("--repeats", type=int, default=5, help="timed rounds after the warm-up")
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    parser.add_argument("--folder", default=".", help="a folder on the disk to measure")
    parser.add_argument("--json", help="write every time to this file")
    parser.add_argument("--chart", help="draw the main rows into this PNG file")
    options = parser.parse_args()
    if unknown := set(options.parts) - {*RACES, *FIGURES}:
        parser.error(f"unknown parts: {', '.join(unknown)}")
    warnings.simplefilter("ignore")  # the peers' deprecations
    logging.getLogger("torchsnapshot").setLevel(logging.ERROR)
    print(f"torch {torch.__version__}, Python {platform.python_version()}, {os.cpu_count()} cores", flush=True)
    races, figures, shown = {}, {}, set()
    for part in options.parts or RACES + FIGURES:
        with tempfile.TemporaryDirectory(prefix="bench-", dir=os.path.abspath(options.folder)) as folder:
            if part in RACES:
                result = race(part, folder, options.contenders, options.repeats, figures)
                races |= result
                print(f"\n{report.race_table(result)}" if result else "", flush=True)
            else:
                figures[part] = measure(part, folder, options.repeats)
            for name in figures.keys() - shown:
                print(f"\n{name}: {json.dumps(figures[name])}", flush=True)
            shown = set(figures)
        if options.json:
            with open(options.json, "w") as file:
                json.dump({"races": races, "figures": figures}, file, indent=1)
    if options.chart:
        report.chart(races, options.chart)


if __name__ == "__main__":
    main()
