"""A model that is split over ranks which are threads here, with the real gloo between them."""

import threading
from contextlib import ExitStack, contextmanager

import torch.distributed as dist

from tests.support.driving import load
from utilities.distributed import tensor_parallel
from utilities.distributed.group import RankGroup
from utilities.distributed.launcher import RankInfo
from utilities.distributed.leader import follow
from utilities.distributed.rank import load_rank

LIMITS = {
    "dtype": "fp32",
    "max_rolling_batch_prefill_tokens": 20,
    "max_rolling_batch_size": 3,
    "max_model_len": 64,
    "num_threads": 1,
}


@contextmanager
def on_threads(monkeypatch, folder, ranks, **options):
    def load_across_threads(settings, checkpoint, spec):
        def group(rank):
            return RankGroup(store, RankInfo(rank, ranks, rank, ranks), on_loopback=True)

        def follower(rank):
            follow(load_rank(group(rank), settings, checkpoint, spec))

        for rank in range(1, ranks):
            threading.Thread(target=follower, args=[rank], daemon=True).start()
        return tensor_parallel.load_leader(group(0), settings, checkpoint, spec, ExitStack())

    store = dist.HashStore()
    monkeypatch.setattr("handlers.services.loading.load_across_ranks", load_across_threads)
    service = load(folder, tensor_parallel_degree=ranks, **LIMITS | options)
    yield service
    service.close()
