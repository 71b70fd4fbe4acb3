"""Runs the `resilience` commands in this process, and asks their ports."""

import json
from http.client import HTTPConnection

import click
from celery.bin.base import CLIContext
from click.testing import CliRunner

from celery_resilience.cli.resilience import resilience


def run(project, *args):
    @click.group(commands=[resilience])
    @click.pass_context
    def celery(context):
        context.obj = CLIContext(project.app, no_color=True, workdir=None)
        context.params.update(app=project.name, no_color=True, quiet=False)

    return CliRunner().invoke(celery, ["resilience", *args], catch_exceptions=False)


def report(project, *args):
    return json.loads(run(project, *args, "--json").stdout)


def circuit(project, name):
    (found,) = report(project, "status", name)["circuits"]
    return found


def get(port, path):
    """The status and the body, or (None, "") if nothing listens yet."""
    connection = HTTPConnection("127.0.0.1", port, timeout=30)
    try:
        connection.request("GET", path)
        response = connection.getresponse()
        return response.status, response.read().decode()
    except ConnectionRefusedError:
        return None, ""
    finally:
        connection.close()
