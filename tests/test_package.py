"""The package installs outside the checkout, and runs the README's example there."""

import json
import re
import shlex
import subprocess
import sys
import venv
from pathlib import Path

import pytest

from harness import Process, wait_for
from harness.process import child_env

ROOT = Path(__file__).parent.parent
README = (ROOT / "README.md").read_text()


def pip(python, *args):
    subprocess.run([python, "-m", "pip", "--quiet", *map(str, args)], check=True)


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    directory = tmp_path_factory.mktemp("environment")
    venv.create(directory, with_pip=True)
    return directory / "bin"


@pytest.mark.timeout(300)
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_readmes_example_runs_from_an_installed_package(
    environment, source, tmp_path, redis_server
):
    python = environment / "python"
    pip(python, "uninstall", "--yes", "celery-resilience")
    if source == "wheel":
        pip(sys.executable, "wheel", "--no-deps", "--wheel-dir", tmp_path, ROOT)
        pip(python, "install", *tmp_path.glob("*.whl"))
    else:
        pip(python, "install", f"git+{ROOT.as_uri()}")

    example = re.search(r"```python\n(.*?)```", README, re.DOTALL)[1]
    (tmp_path / "shop.py").write_text(example.replace("redis://localhost", redis_server.url))
    workers, charge, decline, summary = (
        [str(environment / "celery"), *shlex.split(line, comments=True)]
        for line in re.findall(r"^\$ celery (.*)", README, re.MULTILINE)
    )
    env = {"PYTHONPATH": ""}

    def run(*command):
        return subprocess.check_output(command, cwd=tmp_path, env=child_env(env), text=True)

    with Process(workers, cwd=tmp_path, env=env) as fleet:
        for command in (charge, charge, decline):
            run(*command)
        wait_for(lambda: "card_declined" in run(*summary))
        fleet.wait_for_log("charged order 1")
        listing = run(*summary[:-1], "list", "--json")
        assert [json.loads(line)["reason"] for line in listing.splitlines()] == ["permanent"]
        fleet.stop()
        assert fleet.logs().count("charged order 1") == 1
    where = run(python, "-c", "import celery_resilience; print(celery_resilience.__file__)")
    assert where.startswith(str(environment.parent))
