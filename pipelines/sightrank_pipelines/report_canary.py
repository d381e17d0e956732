"""`models report`: joins the events that are waiting, and then judges the canary."""

from sightrank.canary import CanaryReport
from sightrank.storage.workspace import Workspace
from sightrank_service.feedback.canary.report import canary_report
from sightrank_service.feedback.joiner import Joiner
from sightrank_service.joining import second_opinions


def report_canary(workspace: Workspace) -> CanaryReport:
    Joiner(workspace, second_opinions(workspace)).drain()
    return canary_report(workspace)
