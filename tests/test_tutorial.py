import os
import re
import shlex
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from sightrank.spec import CodebookSpec
from tests.support.processes import free_port, program
from tests.support.shop import read_rows

DOCS = Path(__file__).parents[1] / "docs"


def blocks(page, language):
    return re.findall(
        rf"^```{language}\n(.*?)^```", (DOCS / page).read_text("utf-8"), re.DOTALL | re.MULTILINE
    )


def test_the_tutorial_and_the_clients_example_run_as_written(tmp_path, backbones):
    """Only the port differs. Small backbones lie in folders that are named like the default models."""
    program("curl")
    for name, folder in zip((CodebookSpec().image_model, CodebookSpec().text_model), backbones, strict=True):
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).symlink_to(folder)
    *steps, stop = blocks("your-own-data.md", "sh")
    examples = [f"python -c {shlex.quote(code)}" for code in blocks("client.md", "python")]
    script = "\n".join([*steps, *examples, stop]).replace("8000", str(free_port()))
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    with (output := tmp_path / "output").open("w") as file:
        shell = subprocess.Popen(
            [program("bash"), "-e", "-c", script],
            cwd=tmp_path,
            env=os.environ | {"PATH": path, "no_proxy": "127.0.0.1"},
            stdout=file,
            stderr=file,
            start_new_session=True,
        )
    try:
        assert shell.wait(600) == 0, output.read_text()
    finally:
        with suppress(ProcessLookupError):
            os.killpg(shell.pid, signal.SIGKILL)

    said, scored = output.read_text(), read_rows(tmp_path / "scored.csv")
    assert "CHECK" not in said
    assert "The model is better than old_pctr" in said
    assert "The canary is worse: its revenue per request" in said
    assert re.search(r'"ad_id":"spring-sale","visual_ids":\[\d', said)
    assert re.search(r'"unknown_ads":\[\].*"ad_id":"spring-sale","rank":[12]', said)
    assert len(scored) == 5_000
    predicted, observed = (sum(float(row[column]) for row in scored) for column in ("pctr", "click"))
    assert 0.8 < predicted / observed < 1.25


def test_the_python_example_goes_from_a_frame_to_a_verdict(tmp_path):
    code = "\n".join(blocks("python.md", "python"))
    done = subprocess.run(
        [sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.startswith("The model is better than old_pctr")
