"""Divides rows among devices or micro-batches, and sends them from one device to another."""

from jragged._sharding.exchange import all_to_all as all_to_all
from jragged._sharding.stacks import (
    assemble as assemble,
    local_members as local_members,
    shard as shard,
    shard_count as shard_count,
    unshard as unshard,
)
