"""Work for a spawned process. It stands apart from the tests, so that the process need not import torch."""


def send_first_sample(shard, transfer, results):
    results.put(next(shard.read_samples(transfer)))
