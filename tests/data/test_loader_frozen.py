"""A checkpoint holds only a position, so the order and the augmentation must never change."""

import hashlib
import random

import numpy as np
import pytest
import torch

from dist_ckpt import ElasticDataLoader


class Augmented:
    def __len__(self):
        return 115

    def __getitem__(self, index):
        return index, random.getrandbits(30), int(np.random.randint(2**30)), int(torch.randint(2**30, ()))

    def __getitems__(self, indices):
        return [self[index] for index in indices]


def digest(**options):
    """Of two epochs' batches, with the epoch and the saved state after each."""
    loader = ElasticDataLoader(Augmented(), 12, collate_fn=lambda samples: (samples, random.getrandbits(30)), **options)
    seen = [
        (batch, loader.epoch, loader.at_step_boundary and sorted(loader.state_dict().items()))
        for _ in range(2)
        for batch in loader
    ]
    return hashlib.sha256(repr((seen, len(loader), loader.epoch)).encode()).hexdigest()[:16]


RELEASED = [  # as the code of commit 53c0786 computes them
    ({}, "45336fddca818156"),
    ({"shuffle": False, "drop_last": False}, "5d565774dc63021d"),
    ({"seed": 7, "drop_last": False, "dp_rank": 1, "dp_size": 3, "micro_batch_size": 2}, "646ba78ef84dea98"),
]
WEIGHTS, LENGTHS = [index % 7 / 3 for index in range(115)], [index * 37 % 301 for index in range(115)]
ADDED = [
    ({"weights": WEIGHTS}, "444e57062ede9f7c"),
    ({"lengths": LENGTHS, "drop_last": False}, "f5894b9f9e75404e"),
    ({"weights": WEIGHTS, "lengths": LENGTHS}, "af703935fbe8a385"),
]


@pytest.mark.parametrize(("options", "expected"), RELEASED + ADDED)
def test_batches_and_states_never_change(options, expected):
    assert digest(**options) == expected


@pytest.mark.parametrize("options", [{"weights": WEIGHTS}, {"lengths": LENGTHS, "shuffle": False}])
def test_a_version_without_weights_and_lengths_cannot_take_their_state(options):
    """It ignores fields that it does not know, and compares `shuffle` with its own."""
    assert ElasticDataLoader(range(115), 12, **options).state_dict()["shuffle"] not in (False, True)
