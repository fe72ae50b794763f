"""`sharded-optim check`: what becomes of each key of a DeepSpeed config."""

from __future__ import annotations

import argparse
import json
from typing import Any

_SETTINGS = ("stage", "optimizer", "scheduler", "offload", "offload_param", "gradient_clipping")


def run(flags: argparse.Namespace) -> int:
    reports = [_report(file) for file in flags.files]
    if flags.json:
        print("\n".join(map(json.dumps, reports)))
    else:
        print("\n\n".join(map(_as_text, reports)))
    return 0 if all(report["ok"] for report in reports) else 1


def _report(file: str) -> dict[str, Any]:
    from sharded_optim.integrations.deepspeed.config import Config, ConfigError, Status, Verdict
    from sharded_optim.integrations.deepspeed.config.interplay import BATCH_KEYS

    try:
        config = Config(file)
    except ConfigError as error:
        fault = str(error).removeprefix(f"{file}: ")
        return {"file": file, "ok": False, "error": fault, **dict.fromkeys(_SETTINGS), "keys": []}
    verdicts = list(config.verdicts)
    if all(config.raw.get(key) is None for key in BATCH_KEYS[:2]):
        note = f"initialize needs it, or {BATCH_KEYS[0]}"
        verdicts.append(Verdict(BATCH_KEYS[1], Status.TO_FILL, note))
    statuses = {verdict.key: verdict.status for verdict in verdicts}
    stand_ins = {Status.TO_FILL: "auto", Status.REFUSED: None}

    def unless_open(key: str, value: object) -> object:
        return stand_ins.get(statuses.get(key, Status.APPLIED), value)

    return {
        "file": file,
        "ok": Status.REFUSED not in statuses.values(),
        "error": None,
        "stage": unless_open("zero_optimization.stage", config.stage),
        "optimizer": config.values.optimizer.type,
        "scheduler": config.values.scheduler.type,
        "offload": config.offload_device,
        "offload_param": config.offload_device if config.offloads_parameters else None,
        "gradient_clipping": unless_open("gradient_clipping", config.values.gradient_clipping),
        "keys": [verdict._asdict() for verdict in verdicts],
    }


def _as_text(report: dict[str, Any]) -> str:
    if report["error"]:
        return f"{report['file']}: refused: {report['error']}"
    heading = "usable" if report["ok"] else "refused"
    if report["ok"]:
        given = [key for key in _SETTINGS if report[key] is not None]
        heading += " with " + ", ".join(f"{key} {report[key]}" for key in given)
    lines = [f"{report['file']}: {heading}"]
    for entry in report["keys"]:
        key = entry["key"] if entry["key"].isprintable() else ascii(entry["key"])
        lines.append(f"  {entry['status']:<14}{key}{': ' if entry['note'] else ''}{entry['note']}")
    return "\n".join(lines)
