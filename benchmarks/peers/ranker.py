"""What each peer serves: the same features and graphs, with precomputed ad rows, dicts and msgspec."""

import gc
import os
from pathlib import Path

import msgspec
import numpy as np
import onnxruntime

from benchmarks.workload import REQUEST_FIELDS

FOLDER = Path(os.environ.get("PEER_FOLDER", "."))


class Candidate(msgspec.Struct, gc=False):
    ad_id: str
    bid: float


class Request(msgspec.Struct, gc=False):
    user_id: str
    features: dict[str, list[str]]
    candidates: list[Candidate]


class Result(msgspec.Struct, gc=False):
    ad_id: str
    rank: int
    pctr: float
    ecpm: float


decode = msgspec.json.Decoder(Request).decode
encode = msgspec.json.Encoder().encode


def open_graph(path):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    return onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])


class Ranker:
    def __init__(self, graph, folder=FOLDER):
        self.session = open_graph(folder / f"{graph}.onnx")
        names = {given.name for given in self.session.get_inputs()}
        self.tables = {
            name: table for name, table in np.load(folder / f"{graph}.npz").items() if name in names
        }
        lookups = msgspec.json.decode((folder / "lookups.json").read_bytes())
        self.ads, self.vocabularies, self.unknown = (
            lookups["ads"],
            lookups["vocabularies"],
            lookups["unknown"],
        )
        gc.freeze()

    def rows(self, name, tokens):
        get, unknown = self.vocabularies[name].get, self.unknown[name]
        return [get(token, unknown) for token in tokens]

    def inputs(self, request):
        lists = [self.rows(name, request.features.get(name, ())) for name in REQUEST_FIELDS]
        width, get = max(map(len, lists)), self.ads.get
        return self.tables | {
            "request_categories": np.array([self.rows("user_id", [request.user_id])], np.int32),
            "request_lists": np.array([[rows + [0] * (width - len(rows)) for rows in lists]], np.int32),
            "candidate_rows": np.array(
                [get(candidate.ad_id, 0) for candidate in request.candidates], np.int64
            ),
        }

    def rank(self, request):
        candidates = request.candidates
        pctr = 1 / (1 + np.exp(-self.session.run(None, self.inputs(request))[0], dtype=np.float64))
        ecpm = 1000 * pctr * np.array([candidate.bid for candidate in candidates])
        order = np.argsort(-ecpm, kind="stable")
        ad_ids = [candidates[place].ad_id for place in order.tolist()]
        ranks = range(1, len(order) + 1)
        return {"results": list(map(Result, ad_ids, ranks, pctr[order].tolist(), ecpm[order].tolist()))}
