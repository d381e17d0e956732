"""`models list`: every model, with its state and how it has done offline and online."""

from typing import Any

import msgspec

from sightrank.storage.workspace import Workspace
from sightrank_service.feedback.stored_models import stored_models


def list_models(workspace: Workspace) -> list[dict[str, Any]]:
    """Newest first, as JSON's own types."""
    return [*map(msgspec.to_builtins, stored_models(workspace))]
