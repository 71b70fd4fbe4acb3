"""`resilience lint`."""

import json
import re

import pytest
from click.testing import CliRunner

from celery_resilience.cli.resilience import resilience

CARELESS = """\
import logging, requests
logger = logging.getLogger(__name__)

def call(url):
    try:
        requests.get(url)  # S113
    except:  # E722 S110
        pass
    try:
        call(url)
    except OSError:
        raise ValueError("no")  # B904
    try:
        call(url)
    except OSError:
        logger.exception("failed")  # RES001
        raise
    try:
        call(url)
    except Exception:  # BLE001
        return None
"""
CAREFUL = """\
import logging, requests

def call(url):
    try:
        requests.get(url, timeout=3)
    except KeyError as error:
        raise ValueError("no") from error
    except OSError:
        logging.error("failed")  # noqa: RES001
        raise
"""


@pytest.fixture(autouse=True)
def in_empty_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def lint(*args):
    return CliRunner().invoke(resilience, ["lint", *args], catch_exceptions=False)


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n")])
def test_each_fault_is_found_on_its_line(tmp_path, encoding, newline):
    file = tmp_path / "my tasks.py"
    file.write_text(CARELESS, encoding=encoding, newline=newline)
    (tmp_path / "ruff.toml").write_text('fix = true\n[lint.per-file-ignores]\n"*" = ["ALL"]')
    before = file.read_bytes()

    found = json.loads(lint(".", "--json").stdout)["findings"]

    assert {(item["line"], item["code"]) for item in found} == {
        (number, code)
        for number, line in enumerate(CARELESS.splitlines(), 1)
        for code in re.findall(r"[A-Z]+\d+", line)
    }
    assert file.read_bytes() == before
    assert len(list(tmp_path.iterdir())) == 2


def test_it_is_advisory_unless_strict(tmp_path):
    (tmp_path / "careless.py").write_text(CARELESS)
    (tmp_path / "careful.py").write_text(CAREFUL)
    advice = lint("careless.py")
    assert advice.exit_code == 0
    assert advice.stdout.startswith("careless.py:6:9: S113 the call has no timeout")
    assert lint("careless.py", "--strict").exit_code == 1
    assert lint("careful.py", "--strict").exit_code == 0


def test_what_cannot_be_checked_does_not_pass(tmp_path):
    assert lint("missing").exit_code == 2
    assert "no Python files" in lint(".").stderr
    for content in (b"def (", b"x = '\xff'"):
        (tmp_path / "broken.py").write_bytes(content)
        assert lint(".", "--strict").exit_code == 1
