"""`sharded-optim run`: the stand-in package under stock libraries, and the names that it has."""

import json
import os
import signal
import sys
from pathlib import Path

import pytest

from sharded_optim.integrations.deepspeed import stand_in
from tests.front_ends.llama import write_model
from tests.launching import ROOT, finish, free_port, start
from tests.projects.scan import names_in, scan, verdict_on

RUN = [sys.executable, "-m", "sharded_optim", "run"]
STAGES = [2, 3]


@pytest.fixture(scope="module")
def stock_runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stock")
    write_model(folder / "model")
    launch = ["deepspeed", "--num_gpus=2", f"--master_port={free_port()}", "--module"]
    paths = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    command = [*RUN, *launch, "tests.integrations.stock_libraries", *STAGES]
    _, errors = finish(start(command, folder, PYTHONPATH=paths))
    assert "this engine is sharded_optim's, and not DeepSpeed's: AdamW, stage 2, 2 rank" in errors
    return json.loads((folder / "results.json").read_text())


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize("library", ["Trainer", "TRL", "Accelerate"])
def test_stock_libraries_have_ddps_losses_and_resume(stock_runs, library, stage):
    losses = stock_runs[f"{library} {stage}"]
    assert len(losses) == 4 and losses == pytest.approx(stock_runs[f"{library} DDP"], rel=1e-5)
    assert stock_runs[f"{library} {stage} resumed"][-2:] == losses[-2:]


@pytest.mark.parametrize(
    "case", ["loaded", "new head", "from a config", "resized", "adapted", "generated"]
)
def test_models_that_transformers_divides_are_the_plain_ones(stock_runs, case):
    assert stock_runs[f"{case} divided"] == stock_runs[f"{case} plain"]


def test_every_name_that_the_libraries_use_is_served_or_refused():
    verdicts = scan("transformers", "accelerate", "peft", "trl")
    assert verdicts["deepspeed.zero.Init"] == "served"
    assert verdicts["deepspeed.tp_model_init"] == "refused"
    assert [name for name, verdict in verdicts.items() if verdict == "unknown"] == []
    found = names_in("from deepspeed import comm as c\nc.novel(c.get_rank())")
    assert [name for name in found if verdict_on(name) == "unknown"] == ["deepspeed.comm.novel"]


USE_THE_NAMES = """
import importlib.metadata, pytest, torch, deepspeed, sharded_optim as so
from deepspeed.ops.adam import DeepSpeedCPUAdam, FusedAdam
from deepspeed.ops.lion import DeepSpeedCPULion
from deepspeed.runtime.sequence_parallel.ulysses_sp import UlyssesSPAttentionHF
from sharded_optim.integrations.deepspeed import initialize

assert importlib.metadata.version("deepspeed") == deepspeed.__version__
for statement, error, message in (
    ("import deepspeed.moe.layer", ImportError, "no deepspeed.moe: .*without `sharded-optim run`"),
    ("from deepspeed.utils import novel", ImportError, "no deepspeed.utils.novel: do without"),
    ("deepspeed.zero.novel", AttributeError, "no deepspeed.zero.novel: do without"),
    ("deepspeed.tp_model_init(None)", NotImplementedError, "leave autotp_size at 1"),
    ("UlyssesSPAttentionHF.register_with_transformers()", NotImplementedError, "use stage 3"),
    ("initialize()", RuntimeError, "needs DeepSpeed's own engine"),
):
    with pytest.raises(error, match=message):
        exec(statement)

for build, kind, after in (
    (lambda p: FusedAdam(p, 0.1, weight_decay=0.5), so.AdamW, 0.95),
    (lambda p: DeepSpeedCPUAdam(p, 0.1, weight_decay=0.5, adamw_mode=False), so.Adam, 0.9),
    (lambda p: DeepSpeedCPULion(model_params=p, lr=0.1, weight_decay=0.5), so.Lion, 0.95),
):
    torch.nn.init.ones_((model := torch.nn.Linear(1, 1, bias=False)).weight)
    engine, optimizer, *_ = deepspeed.initialize(
        model=model, optimizer=build(model.parameters()), config={"train_batch_size": 1}
    )
    engine.backward(engine(torch.zeros(1)).sum()), engine.step()  # Only the decay acts.
    assert type(optimizer) is kind and model.weight.item() == pytest.approx(after)
assert deepspeed.comm.get_world_size() == 1
assert deepspeed.get_accelerator().current_device_name() == "cpu"
"""


def test_optimizers_become_ours_and_other_names_say_what_to_do():
    env = {"PYTHONPATH": stand_in.environment(os.environ)["PYTHONPATH"]}
    finish(start([sys.executable, "-c", USE_THE_NAMES], ROOT, **env))
    assert not stand_in.is_active()


def test_the_command_gets_its_words_and_signals_and_gives_its_status():
    script = 'trap "exit 7" USR1; echo "$1"; command -v deepspeed; while :; do sleep 0.02; done'
    job = start([*RUN, "--", "sh", "-c", script, "sh", "--help $HOME"], ROOT)
    assert job.stdout.readline() == "--help $HOME\n"
    assert Path(job.stdout.readline().strip()) == stand_in.PATH / "bin/deepspeed"
    job.send_signal(signal.SIGUSR1)
    assert "standing in for the deepspeed package" in finish(job, 7)[1]


def test_a_missing_command_gets_one_line():
    _, errors = finish(start([*RUN, "absent.py"], ROOT), 127)
    assert errors.count("\n") == 1 and "put python before a script" in errors
