"""Settings, read from `SIGHTRANK_*` environment variables."""

from pathlib import Path
from typing import Literal

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, SecretStr, ValidationError
from pydantic_settings import BaseSettings, SettingsConfigDict

from sightrank.errors import Invalid

Device = Literal["auto", "cpu", "cuda"]
Role = Literal["all", "score", "upload"]


class Settings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="SIGHTRANK_", env_ignore_empty=True, frozen=True)

    workspace: Path = Path("workspace")
    database_url: SecretStr | None = None
    redis_url: SecretStr | None = None
    storage_url: str | None = None

    device: Device = "auto"
    encoder_threads: PositiveInt | None = None

    role: Role = "all"
    shed_after_ms: PositiveFloat = 15
    profile_deadline_ms: PositiveFloat = 25
    write_timeout_seconds: PositiveFloat = 5
    uploads_per_second: PositiveFloat = 100
    drain_seconds: NonNegativeInt = 2
    metrics_folder: Path | None = None
    log_level: Literal["debug", "info", "warning", "error"] = "info"

    record: bool = True
    record_max_bytes: PositiveInt = 5 << 30
    record_retention_days: PositiveFloat = 7
    join: bool = True
    click_window_seconds: PositiveFloat = 1_800
    live_correction: bool = True
    event_max_bytes: PositiveInt = 50 << 30
    event_retention_days: PositiveFloat = 30
    model_retention_days: NonNegativeFloat = 30
    creative_retention_days: NonNegativeFloat = 30


def load_settings() -> Settings:
    try:
        return Settings()
    except ValidationError as error:
        fault = error.errors()[0]
        raise Invalid(f"SIGHTRANK_{str(fault['loc'][0]).upper()}: {fault['msg']}") from None
