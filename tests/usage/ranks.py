"""What each of two gloo processes runs for test_distributed.py: `python -m ... RANK FILE`."""

import copy
import sys
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from examples import sharded_search
from examples.train_autoencoder import SparseAutoencoder
from tests.harness import traced
from tests.usage.processes import PATIENCE

RANKS = 2


def train(forward, parameters, batches):
    optimizer = torch.optim.SGD(parameters, lr=0.5)
    for batch in batches:
        optimizer.zero_grad()
        forward(batch).backward()
        optimizer.step()


def trains_as_one_eager_process(distribute):
    torch.manual_seed(0)
    reference, batches = SparseAutoencoder(256, 1200, 4), torch.randn(3, RANKS, 8, 256)
    model = copy.deepcopy(reference)
    train(reference, reference.parameters(), batches.flatten(1, 2))
    compiled = torch.compile(distribute(model), backend="accel", options={"strict": True})
    train(compiled, model.parameters(), batches[:, dist.get_rank()])
    for got, want in zip(model.parameters(), reference.parameters(), strict=True):
        whole = got.full_tensor() if hasattr(got, "full_tensor") else got
        torch.testing.assert_close(whole, want, rtol=1e-4, atol=1e-5)


def ddp_in_buckets(model):
    """Dynamo cuts the graph at each bucket, and compiles the pieces one by one."""
    return DistributedDataParallel(model, bucket_cap_mb=1)


def fsdp2(model):
    return fully_shard(model, mesh=init_device_mesh("cpu", (RANKS,)))


JOBS = {
    "DistributedDataParallel": lambda: trains_as_one_eager_process(ddp_in_buckets),
    "FSDP2": lambda: trains_as_one_eager_process(fsdp2),
    "sharded search": sharded_search.main,
}

if __name__ == "__main__":
    rank, store = int(sys.argv[1]), dist.FileStore(sys.argv[2], RANKS)
    patience = timedelta(seconds=PATIENCE)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=RANKS, timeout=patience)
    for name, job in JOBS.items():
        torch.compiler.reset()
        with traced() as trace:
            job()
        assert any("aten.topk" in launch.program.kernel.ops for launch in trace.ran)
        assert len(trace.plans) >= (4 if name == "DistributedDataParallel" else 2)
        print(f"passed: {name}", flush=True)
    dist.barrier()
    dist.destroy_process_group()
