"""A compiled model trains on several processes, under DDP and FSDP2. Run as a script, this file starts two."""

import copy
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.fusion.torch_backend.support import compiled, torch


class Block(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x).tanh()


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = torch.nn.ModuleList(Block(512, 512) for _ in range(2))

    def forward(self, x):
        return self.blocks[1](self.blocks[0](x))


def train(rank, store):
    def under_ddp(model):
        """Dynamo cuts the graph at the buckets, which here are as small as a block."""
        return compiled(torch.nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1))

    def under_fsdp(model):
        """As FSDP2 is used: each block is compiled, and its weights are gathered and freed around it."""
        mesh, report = init_device_mesh("cpu", (2,)), Report()
        for block in model.blocks:
            block.compile(backend=backend, options={"report": report})
            fully_shard(block, mesh=mesh)
        return fully_shard(model, mesh=mesh), report

    torch.distributed.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    torch.manual_seed(0)
    torch.set_num_threads(1)
    batches = torch.randn(2, 2, 4, 512)
    for wrap in (under_ddp, under_fsdp):
        whole = Model()
        ours, report = wrap(model := copy.deepcopy(whole))
        for batch in batches:
            for run, parameters, x in ((whole, whole.parameters(), batch), (ours, model.parameters(), batch[rank])):
                run(x).square().mean().backward()
                with torch.no_grad():
                    for each in parameters:
                        each -= each.grad
                        each.grad = None
        found = [each.full_tensor() if wrap is under_fsdp else each for each in model.parameters()]
        torch.testing.assert_close(found, list(whole.parameters()))
        assert report.share == 1 and {graph.kind for graph in report.graphs} == {"forward", "backward"}, str(report)
    torch.distributed.destroy_process_group()


@pytest.mark.skipif(sys.platform != "linux" or not torch.distributed.is_available(), reason="needs gloo on loopback")
def test_two_processes_train_as_one_does_on_the_whole_batch(tmp_path):
    paths = os.pathsep.join([str(Path(__file__).parents[3]), *sys.path])
    environment = os.environ | {"PYTHONPATH": paths, "GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    subprocess.run([sys.executable, "-P", __file__, str(tmp_path / "store")], env=environment, check=True, timeout=600)


if __name__ == "__main__":
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    from tir.fusion.torch_backend import Report, backend

    # A fork spares the second process the imports, which take most of the time.
    torch.multiprocessing.start_processes(train, (sys.argv[1],), 2, daemon=True, start_method="fork")
