"""Writes the report."""

from pathlib import Path

from sightrank.model_card import Details
from sightrank.workspace import Workspace
from sightrank_training.ctr.trainer import Trial


def write_report(path: Path, workspace: Workspace, details: Details, trial: Trial) -> None:
    path.write_text(f"<!doctype html><title>Sightrank</title><p>{len(trial.checks)} checks")
