"""Run under torchrun: a compiled model in DDP or FSDP2 trains as one process does on the whole batch."""

import copy
import sys

import torch
from torch import distributed, nn
from torch.distributed.fsdp import fully_shard

import eingrad as eg


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.TransformerEncoderLayer(128, 2, 1024, dropout=0, batch_first=True)

    def forward(self, x):
        return self.layer(x)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks, self.head = nn.Sequential(Block(), Block()), nn.Linear(128, 4)

    def forward(self, x):
        return self.head(self.blocks(x))


def in_ddp(model):
    # Buckets so small that Dynamo cuts the graph between them.
    return torch.compile(
        nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1), backend="eingrad"
    )


def in_fsdp(model):
    for block in model.blocks:
        fully_shard(block).compile(backend="eingrad")
    return fully_shard(model)


def main():
    distributed.init_process_group("gloo")
    rank, count = distributed.get_rank(), distributed.get_world_size()
    for wrap in (in_ddp, in_fsdp):
        torch.manual_seed(0)
        alone = Model()
        shared = wrap(model := copy.deepcopy(alone))
        optimizers = [torch.optim.SGD(own.parameters(), 0.1) for own in (alone, model)]
        for length in (5, 5, 7, 6):
            batch = torch.randn(count, 3, length, 128)
            for own, x, optimizer in zip(
                (alone, shared), (batch.flatten(0, 1), batch[rank].clone()), optimizers, strict=True
            ):
                optimizer.zero_grad()
                own(x).sin().mean().backward()
                optimizer.step()
        whole = [x.full_tensor() if wrap is in_fsdp else x for x in model.parameters()]
        torch.testing.assert_close(whole, list(alone.parameters()))
        report = eg.backend_report(clear=True)
        assert report.programs > 1 and not report.fallbacks, str(report)
        print(wrap.__name__, "agrees", file=sys.stderr)
    distributed.destroy_process_group()


if __name__ == "__main__":
    main()
