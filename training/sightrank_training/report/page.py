"""Writes a training's report: one HTML file that needs nothing else, and names no user."""

import time
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined

from sightrank.registry.model_card import Details
from sightrank.storage.bundles import Stamp
from sightrank.storage.workspace import Workspace
from sightrank_training.ctr.trainer import Trial
from sightrank_training.report import charts
from sightrank_training.report.baseline import compare_with_baseline
from sightrank_training.report.families import families
from sightrank_training.report.feature_worth import feature_worth
from sightrank_training.report.usm_map import usm_map


def write_report(path: Path, workspace: Workspace, stamp: Stamp, details: Details, trial: Trial) -> None:
    codebook = details.encoders.codebook if details.encoders.visual_ids else None
    usage = workspace.bundles.open(codebook).details["usage"] if codebook else []
    points, groups = usm_map(trial), trial.validation.groups()
    templates = Environment(
        loader=PackageLoader("sightrank_training", "report"), autoescape=True, undefined=StrictUndefined
    )
    page = templates.get_template("page.html").render(
        model=stamp.id,
        date=time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime(stamp.created)),
        details=details,
        spec=trial.learner.spec,
        baseline=compare_with_baseline(trial),
        worth=feature_worth(trial),
        learning=charts.learning(trial.checks, trial.plan.steps) if trial.checks else [],
        reliability={name: charts.reliability(name, rows) for name, rows in groups.items() if len(rows.pctr)},
        usage=charts.usage(usage) if usage else None,
        families=families(workspace, codebook, trial.split.training.dataset.ads) if codebook else [],
        usm_map=charts.usm_map(*points) if points else None,
    )
    path.write_text(page, "utf-8")
