from secrets import token_hex

import pytest

from celery_resilience import DeadLetters
from harness.fixtures import open_project
from tests.apps import write
from tests.deadletters.support import SOURCE


def running_shop(request, broker):
    with open_project(request, broker) as project:
        write(project, SOURCE)
        project.provider.dedupe = True
        project.worker(env={"C_FORCE_ROOT": "1"})  # it accepts pickle, and CI runs as root
        yield project


@pytest.fixture(scope="package")
def shop(request):
    """The app on Redis, with a worker."""
    yield from running_shop(request, "redis")


@pytest.fixture(scope="module", params=["redis", "rabbitmq", "quorum"])
def any_shop(request):
    if request.param == "redis":
        yield request.getfixturevalue("shop")
    else:
        yield from running_shop(request, request.param)


@pytest.fixture
def idle(project):
    """The app with an empty store of its own, and no worker."""
    write(project, SOURCE)
    return project


@pytest.fixture
def letters(idle):
    return DeadLetters(idle.app, by="ada")


@pytest.fixture
def name():
    return f"t{token_hex(4)}"
