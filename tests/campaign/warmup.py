"""Pays once, before any fork, for what each rank would otherwise load for itself."""

import asyncio
import functools

import aiobotocore.session

from dist_ckpt import Checkpointer
from tests.campaign.model import Model


def warm_up(folder):
    model = Model()
    model.learn(next(model.batches()))
    state = {"weights": model.shard, "progress": model.progress, "data": model.loader}
    with Checkpointer(folder, state) as ckpt:
        ckpt.save(1)
        ckpt.restore()


def warm_options():
    """Storage options with a session that has read S3's service description, which takes half a second."""
    return {"session": _session()}


@functools.cache
def _session():
    session = aiobotocore.session.AioSession()

    async def use():
        async with session.create_client("s3") as client:
            await client.list_objects_v2(Bucket="bucket", MaxKeys=1)

    asyncio.run(use())
    return session
