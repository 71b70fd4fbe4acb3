"""What earlier releases stored still opens and runs."""

import json
from pathlib import Path

import pytest

from harness.fixtures import open_project
from tests.apps import letter_of, waiting, write
from tests.stores.formats import DETAILS, SOURCE, latin_client, load

FIXTURES = Path(__file__).with_name("fixtures")


@pytest.fixture(scope="module", params=sorted(path.name for path in FIXTURES.iterdir()))
def shop(request):
    with open_project(request) as project:
        project.fixture = json.loads((FIXTURES / request.param).read_text())
        load(latin_client(project.redis), project.fixture["keys"])
        write(project, SOURCE)
        project.worker(concurrency=1)
        yield project


def test_a_finished_key_gives_its_result(shop):
    assert shop.module.charge.delay("paid", DETAILS).get(timeout=30) == {"receipt": 12}
    assert not shop.ledger.count("charged")


def test_an_uncertain_key_still_stops_its_effect(shop):
    assert letter_of(shop, shop.module.charge.delay("in doubt", DETAILS)).reason == "uncertain"
    assert not shop.ledger.count("charged")


def test_a_repeat_gives_the_provider_the_same_key(shop):
    shop.module.refund.delay("in doubt", DETAILS).get(timeout=30)
    assert [entry["key"] for entry in shop.ledger.read("refunded")] == [
        shop.fixture["provider_key"]
    ]


def test_a_paused_job_resumes_with_its_history_and_its_finished_step(shop):
    assert waiting(shop, "api") == 1 and not shop.ledger.count("ordered")
    store = shop.app.resilience.store
    assert store.call("pause", {"circuit": "api", "partition": "", "paused": False}) == 1
    (ordered,) = shop.ledger.wait("ordered")
    assert (ordered["details"], ordered["reserved"]) == (DETAILS, {"seat": 7})
    assert ordered["attempt"] == 2 and not shop.ledger.count("reserved")
