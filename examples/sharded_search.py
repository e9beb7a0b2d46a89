"""Exact search of a database that is split over processes: a fused top-k on each, then a merge.

torchrun --nproc-per-node 2 examples/sharded_search.py
"""

import torch
import torch.distributed as dist

K = 10
SHARD_ROWS = 20_000


@torch.compile(backend="accel")
def search_shard(queries, shard, first_row):
    scores, rows = (queries @ shard.T).topk(K)
    return scores, rows + first_row


@torch.compile(backend="accel")
def merge(scores, rows):
    """Candidates come in the order of their shards, so a tie still goes to the lowest row."""
    best, places = torch.cat(scores, -1).topk(K)
    return best, torch.cat(rows, -1).gather(-1, places)


def from_every_rank(tensor):
    gathered = [torch.empty_like(tensor) for _ in range(dist.get_world_size())]
    dist.all_gather(gathered, tensor)
    return gathered


def vectors(count, seed):
    return torch.randn(count, 64, generator=torch.Generator().manual_seed(seed))


def main():
    rank, ranks = dist.get_rank(), dist.get_world_size()
    queries, shard = vectors(32, seed=ranks), vectors(SHARD_ROWS, seed=rank)
    # Only K candidates for each query leave a process.
    scores, rows = merge(*map(from_every_rank, search_shard(queries, shard, rank * SHARD_ROWS)))
    if rank == 0:
        whole = torch.cat([vectors(SHARD_ROWS, seed) for seed in range(ranks)])
        torch.testing.assert_close((scores, rows), tuple((queries @ whole.T).topk(K)))
        print(f"{ranks} shards give eager's result. Nearest to the first query: {rows[0].tolist()}")


if __name__ == "__main__":
    dist.init_process_group("gloo")
    main()
    dist.destroy_process_group()
