"""`sharded-optim plan`: what each set-up would need, from a model's shapes alone."""

from __future__ import annotations

from argparse import Namespace

from sharded_optim.cli.plan import report
from sharded_optim.cli.plan.search import make_plan


def run(flags: Namespace) -> None:
    plan = make_plan(flags)
    print(report.as_json(plan) if flags.json else report.as_text(plan))
