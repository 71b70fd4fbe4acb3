"""Redraws docs/status.svg from the real commands: python -m scripts.draw_status"""

import io
import re
import tempfile
from pathlib import Path

from rich.console import Console
from rich.text import Text

from harness import Project, RedisServer, wait_for

SHOP = """
    import os
    from celery import Celery
    from celery_resilience import *

    app = Celery("shop", broker=os.environ["BROKER_URL"])
    install(app, release="2.4.1", dependencies=[
        Dependency("payments", concurrency=2, slo=0.9), Dependency("mail", concurrency=2),
    ])

    @app.task(base=MutatingTask, name="charge", dependency="payments", idempotency_key="{order}")
    def charge(order):
        if order % 25 == 0:
            raise DomainError("card_declined")

    @app.task(base=ResilientTask, name="refund", dependency="payments")
    def refund(order):
        return {}["currency"]

    @app.task(base=ResilientTask, name="send_receipt", dependency="mail")
    def send_receipt(order):
        if order > 150:
            raise TransientError("smtp_421")
"""
COMMANDS = ("resilience status", "dlq summary")
TERMINAL = {"COLUMNS": "80", "FORCE_COLOR": "1"}


def main() -> None:
    console = Console(file=io.StringIO(), record=True, width=80)
    with (
        tempfile.TemporaryDirectory() as directory,
        RedisServer() as redis,
        Project(Path(directory), broker_url=redis.url) as project,
    ):
        project.write(SHOP, "shop")
        project.write("from shop import *")
        for queue in ("payments", "mail", "celery"):
            project.worker(queues=queue)
        for order in range(400):
            project.module.charge.delay(order)
            project.module.send_receipt.delay(order)
        for order in range(12):
            project.module.refund.delay(order)
        wait_for(lambda: len(project.cli("dlq", "list", "--json").stdout.splitlines()) == 28)
        for command in COMMANDS:
            console.print(f"$ celery -A shop {command}", style="bold", highlight=False)
            console.print(Text.from_ansi(project.cli(*command.split(), env=TERMINAL).stdout))
    svg = re.sub(r"@font-face \{.*?\}", "", console.export_svg(title=""), flags=re.DOTALL)
    (Path(__file__).parent.parent / "docs/status.svg").write_text(svg)
    print(console.file.getvalue())


if __name__ == "__main__":
    main()
