"""Plain FastAPI: an async route with a pydantic body, which returns its own bytes."""

import gc
import os
import sys

import uvicorn
from fastapi import FastAPI, Response
from pydantic import BaseModel

from benchmarks.peers import ranker


class Candidate(BaseModel):
    ad_id: str
    bid: float


class Request(BaseModel):
    user_id: str
    features: dict[str, list[str]]
    candidates: list[Candidate]


app = FastAPI(telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False})
model = ranker.Ranker(os.environ["PEER_GRAPH"])


@app.post("/v1/score")
async def score(request: Request):
    return Response(ranker.encode(model.rank(request)), media_type="application/json")


if __name__ == "__main__":
    gc.freeze()
    uvicorn.run(
        app,
        host="127.0.0.1",
        port=int(sys.argv[-1]),
        access_log=False,
        log_level="error",
        proxy_headers=False,
    )
