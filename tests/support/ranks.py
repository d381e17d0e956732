"""Work whose result must not depend on how many processes share it: `python -m ... FOLDER MODELS`."""

import json
import sys
from pathlib import Path

import torch

from sightrank.errors import Invalid
from sightrank.settings import Settings
from sightrank.spec import CodebookSpec
from sightrank.storage.workspace import Workspace
from sightrank_pipelines.codebook import ensure_codebook
from sightrank_training.codebook.trainer import train_codebook
from sightrank_training.distributed import from_first, process_group, rank
from tests.support.pairs import partly_described
from tests.support.shapes import shapes


def codebook():
    spec = CodebookSpec(width=16, epochs=2, batch_size=30)
    trained = train_codebook(spec, partly_described(203), torch.device("cpu"))
    return {
        "losses": [epoch["loss"] for epoch in trained.history],
        "projection": trained.projection.change.flatten().tolist(),
        "codewords": torch.cat([each.flatten() for each in trained.quantizer.parameters()]).tolist(),
    }


def refusal():
    def refuse():
        raise Invalid(f"rank {from_first(rank)} refuses", "field")

    try:
        from_first(refuse)
    except Invalid as error:
        return [str(error), error.field]


def published(folder, image_model, text_model):
    workspace = Workspace(Settings(workspace=folder / "workspace", device="cpu", encoder_threads=1))
    pictures = {workspace.creatives.put(data): text for data, text in shapes(40)}
    spec = CodebookSpec(image_model=image_model, text_model=text_model, width=8, epochs=1, fine_tune=True)
    return ensure_codebook(workspace, spec, pictures).id


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    with process_group():
        results = {
            "codebook": codebook(),
            "refusal": refusal(),
            "published": published(folder, *sys.argv[2:]),
        }
        (folder / f"{rank()}.json").write_text(json.dumps(results))
