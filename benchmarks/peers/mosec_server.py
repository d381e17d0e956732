"""mosec: a Rust front end that hands batches to a Python worker."""

import os

import mosec

from benchmarks.peers import ranker

BATCH = int(os.environ["PEER_BATCH"])


class Worker(mosec.Worker):
    def __init__(self):
        super().__init__()
        self.ranker = ranker.Ranker(os.environ["PEER_GRAPH"])

    def deserialize(self, data):
        return ranker.decode(data)

    def forward(self, data):
        return [self.ranker.rank(request) for request in data] if BATCH > 1 else self.ranker.rank(data)

    def serialize(self, data):
        return ranker.encode(data)


if __name__ == "__main__":
    os.environ.update(MOSEC_LOG_LEVEL="error", MOSEC_TIMEOUT="10000")
    server = mosec.Server()
    server.append_worker(Worker, max_batch_size=BATCH, max_wait_time=1, route="/v1/score")
    server.run()
