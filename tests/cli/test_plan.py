import contextlib
import json
import math
import shlex

import peft
import pytest
import torch
import transformers

import sharded_optim as so
from benchmarks.scale import MODELS, ONE_CARD
from benchmarks.simulation import Case, simulate
from sharded_optim.cli.flags import build_parser
from sharded_optim.cli.main import main
from sharded_optim.cli.plan import recipes
from sharded_optim.cli.plan.search import Sizer, best
from sharded_optim.quant.weight import QuantizedWeight
from tests.launching import finish, start
from tests.training import ours, rule, under_rule

PRECISIONS = {
    "fp32": so.Precision(),
    "int8+remainder8": so.Precision("int8", "int8", "remainder8"),
    "int8+fp16": so.Precision("int8", "int8", "fp16"),
}
CONFIGS = {
    "llama": {"hidden_size": 192, "intermediate_size": 512, "num_key_value_heads": 2},
    "gpt2": {"hidden_size": 96, "n_positions": 128},
}
TINY = "--model", "tiny", "--seq-len", 16
slow = pytest.mark.slow


def case(*values, marks=()):
    return pytest.param(*values, marks=marks, id="-".join(map(str, values)).replace(" ", ""))


def printed(capsys, *flags):
    """CUDA's own memory would dwarf a small model, so it is counted only if a test asks for it."""
    assert main(["plan", "--cuda-memory", "0", *map(str, flags)]) == 0
    return capsys.readouterr().out


def plan(capsys, *flags):
    return json.loads(printed(capsys, *flags, "--json"))


def row_of(*flags, stage=1, precision="fp32", offload="none"):
    sizer = Sizer(build_parser().parse_args(["plan", "--gpu-memory", "99", *map(str, flags)]))
    return next(r for r in sizer.rows(sizer.job) if r.setup[:3] == (stage, precision, offload))


def small_model(folder, kind="llama", **sizes):
    common = {"vocab_size": 1001, "num_hidden_layers": 2, "num_attention_heads": 6}
    sizes = {**common, **CONFIGS.get(kind, CONFIGS["llama"]), **sizes}
    ids = {"bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 0}
    transformers.AutoConfig.for_model(kind, **ids, **sizes).save_pretrained(folder)
    return folder


@pytest.fixture
def llama_7b(tmp_path):
    transformers.LlamaConfig().save_pretrained(tmp_path)
    return tmp_path


def real_model(folder, lora_rank=None, quantize=None, group_size=None):
    config = transformers.AutoConfig.from_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    if quantize:
        so.quantize_linears(model, quantize, **({"group_size": group_size} if group_size else {}))
    if lora_rank:
        lora = peft.LoraConfig(task_type="CAUSAL_LM", r=lora_rank, target_modules="all-linear")
        model = peft.get_peft_model(model, lora)
    return model


def real_state_bytes(folder, precisions, lora_moments=None, **options):
    sizes = {}
    for name in precisions:
        for stage in range(4):
            model = real_model(folder, **options)
            chosen = {"precision": PRECISIONS[name], "sharding": so.Sharding(stage)}
            if lora_moments:
                opt = so.LoRAPro(model, moments=lora_moments, **chosen)
            else:  # Muon chooses its tensors by name.
                opt = (so.Muon if rule() == "muon" else ours)(model, **chosen)
            opt.preinitialize()
            sizes[stage, name] = opt.state_bytes()
    return sizes


def with_keywords(function, keywords, *args):
    return function(*args, **keywords)


@pytest.mark.parametrize(
    ("kind", "name", "options"),
    [
        ("llama", "adamw", {}),
        ("gpt2", "adam-mini", {}),
        ("llama", "lion", {}),
        ("gpt2", "sgd", {}),
        ("llama", "muon", {}),
        pytest.param("llama", "adamw", {"lora_rank": 4, "quantize": "a8w8"}, marks=slow),
        ("llama", "lora-pro", {"lora_rank": 4, "lora_moments": "full"}),
        pytest.param("llama", "adamw", {"quantize": "a8w4"}, marks=slow),
        ("llama", "adamw", {"quantize": "w4", "group_size": 32}),
        pytest.param("llama", "lora-pro", {"lora_rank": 4, "lora_moments": "factor"}, marks=slow),
        pytest.param("llama", "adam-mini", {"lora_rank": 4}, marks=slow),
        pytest.param("llama", "muon", {"lora_rank": 4}, marks=slow),
    ],
    ids=lambda value: "-".join(map(str, value.values())) if isinstance(value, dict) else None,
)
@pytest.mark.sampled(1, at_most=3)
def test_planned_state_is_the_real_state(ranks, kind, name, options, tmp_path, capsys):
    flags = ["--model", small_model(tmp_path, kind), "--gpus", 3, "--gpu-memory", 1]
    flags += ["--activations", 0, "--optimizer", name, *recipes.as_words(options).split()]
    rows = [row for row in plan(capsys, *flags)["rows"] if row["offload"] == "none"]
    planned = {(row["stage"], row["precision"]): row["state"] for row in rows}
    precisions = list(PRECISIONS)[: 3 if "group_size" in options else 2]
    precisions = ["fp32"] if "lora_rank" in options else precisions
    real = ranks(
        3, under_rule, name, with_keywords, real_state_bytes, options, tmp_path, precisions
    )
    for key in real[0]:
        assert planned[key] == max(sizes[key] for sizes in real), key


@pytest.mark.parametrize(
    ("scheme", "group"),
    [("a8w8", None), ("a8w4", None), ("fp8", None), ("w8", None), ("w8", 32), ("w4", 64)],
)
def test_planned_quantized_weights_are_the_real_ones(scheme, group, tmp_path):
    def weight_bytes(model):
        quantized = [p for p in model.parameters() if isinstance(p, QuantizedWeight)]
        plain = [p for p in model.parameters() if not isinstance(p, QuantizedWeight)]
        return sum(p.codes.nbytes + p.scales.nbytes for p in quantized) + sum(
            p.nbytes for p in plain
        )

    flags = "--model", small_model(tmp_path), "--gpus", 1, "--activations", 0, "--lora-rank", 2
    words = recipes.as_words({"quantize": scheme, "group_size": group}).split()
    planned = row_of(*flags).memory.device - row_of(*flags, *words).memory.device
    quantized = real_model(tmp_path, quantize=scheme, group_size=group)
    one_layer_twice_in_fp32 = 2 * 4 * 192 * 512
    real = weight_bytes(real_model(tmp_path)) - weight_bytes(quantized)
    assert planned == real - one_layer_twice_in_fp32


def allocators_peak(run):
    activities = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=activities, profile_memory=True) as profiler:
        run()
    events = [e for e in profiler.profiler.kineto_results.events() if e.name() == "[memory]"]
    changes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
    return torch.tensor(changes).cumsum(0).max().item()


@pytest.mark.parametrize(
    "flags",
    [
        "--batch-size 6",
        "--batch-size 1",
        "--batch-size 6 --grad-accum 2",
        "--batch-size 6 --activation-checkpointing",
        "--batch-size 6 --lora-rank 8 --optimizer adamw",
    ],
)
@pytest.mark.sampled(1, at_most=2)
def test_planned_peak_is_that_of_torchs_allocator(flags, tmp_path):
    config = transformers.AutoConfig.from_pretrained(small_model(tmp_path, num_hidden_layers=4))
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path)
    row = row_of("--model", tmp_path, "--gpus", 1, "--dtype", "fp32", *flags.split())
    pieces = row.setup.grad_accum
    batches = torch.randint(1001, (2 * pieces, row.job.batch_size // pieces, 128))
    script = recipes.python(row.job, row.setup)
    real = allocators_peak(lambda: exec(script, {"batches": batches}))
    assert row.peak == pytest.approx(real, rel=0.05)


@pytest.mark.parametrize(
    ("kind", "sizes"),
    [
        ("gpt2", {}),
        ("qwen2", {}),
        ("gemma2", {"head_dim": 32}),
        ("mixtral", {"num_local_experts": 4}),
        ("phi3", {}),
        ("gptj", {"rotary_dim": 16}),
    ],
)
@slow
def test_other_families_can_be_traced(kind, sizes, tmp_path):
    flags = "--model", small_model(tmp_path, kind, **sizes), "--gpus", 1
    whole, recomputed = row_of(*flags), row_of(*flags, "--activation-checkpointing")
    assert whole.activations > recomputed.activations > 0


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        case("--gpus 8 --gpu-memory 80", [2, "fp32", "none"]),
        case("--gpus 8 --gpu-memory 80 --activations 50", [2, "fp32", "none"], marks=slow),
        case("--gpus 8 --gpu-memory 16", [3, "fp32", "none"], marks=slow),
        case("--gpus 1 --gpu-memory 50", [2, "int8+remainder8", "none"]),
        case("--gpus 1 --gpu-memory 20", [2, "fp32", "cpu"], marks=slow),
        case("--gpus 1 --gpu-memory 32 --host-memory 8", [2, "bf16", "disk"]),
        case("--gpus 1 --gpu-memory 8", [3, "fp32", "param"], marks=slow),
        case("--gpus 1 --gpu-memory 0.5", None, marks=slow),
    ],
)
@pytest.mark.sampled(1, at_most=1)
def test_recommends_the_fastest_that_fits_a_7b_model(flags, expected, llama_7b, capsys):
    row = plan(capsys, "--model", llama_7b, "--activations", 0, *flags.split())["recommended"]
    assert (row and [row["stage"], row["precision"], row["offload"]]) == expected


def one_card(folder, size, *flags):
    """Sizes a Llama 3 for 24 GB, with CUDA's default share of that."""
    dim, hidden, layers, heads, *_ = MODELS[size]
    transformers.LlamaConfig(
        vocab_size=128256,
        hidden_size=dim,
        intermediate_size=hidden,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        num_key_value_heads=8,
        max_position_embeddings=2**17,
    ).save_pretrained(folder)
    words = ["plan", "--model", folder, "--gpus", 1, "--gpu-memory", 24, *flags]
    sizer = Sizer(build_parser().parse_args(map(str, words)))
    return sizer.rows(sizer.job)


def test_one_24_gb_card_trains_8b_at_stage_2(tmp_path):
    row = best(one_card(tmp_path, "8B", "--host-memory", 128))
    assert row.fits and row.setup[:3] == (2, "fp32", "cpu")
    # The weights stay. Gradients, the master's other half and two moments are on the host.
    assert 2 * 8.03e9 < row.peak < 22.5e9
    assert row.memory.host == pytest.approx(8.03e9 * (2 + 2 + 4 + 4), rel=0.01)


def test_one_24_gb_card_trains_8b_on_a_sequence_of_16k_tokens(tmp_path):
    row = best(one_card(tmp_path, "8B", "--batch-size", 1, "--seq-len", 16384))
    assert row.fits and row.setup.activation_checkpointing
    layer_inputs, logits = 32 * 16384 * 4096 * 2, 16384 * 128256 * 4
    weights = 2 * row.setup.offloads_weights
    assert row.activations < logits
    if row.setup.offloads_layer_inputs:
        assert row.memory.host == pytest.approx(8.03e9 * (12 + weights) + layer_inputs, rel=0.01)


def test_one_24_gb_card_and_a_disk_train_all_of_70b_in_few_micro_batches(tmp_path):
    rows = one_card(tmp_path, "70B", "--host-memory", 64, "--batch-size", 32, "--seq-len", 512)
    assert {row.setup.offload for row in rows if row.fits} == {"param+disk"}
    (row,) = (row for row in rows if row.fits and row.setup.precision == "fp32")
    assert row.setup.grad_accum <= 2 and row.setup.activation_checkpointing
    assert row.memory.disk == pytest.approx(70.55e9 * 14, rel=0.01)
    written = 70.55e9 * (12 + 2 * row.setup.grad_accum)
    assert row.cost.written == pytest.approx(written, rel=0.01)
    command = recipes.command(row.job, row.setup)
    assert "--offload-params --offload-dir" in command and "--save-every" not in command


def test_lora_streams_a_quantized_70b_base_from_the_host(tmp_path):
    job = "--lora-rank", 16, "--quantize", "w4", "--activations", 4
    row = best(one_card(tmp_path, "70B", "--host-memory", 128, *job))
    assert row.fits and row.setup.offload == "param"
    # Codes with a scale for 32 of them, two tables in bf16, and the factors with all they need.
    expected = 68.45e9 * (1 / 2 + 4 / 32) + 2 * 2 * 1.05e9 + 207e6 * 16
    assert row.memory.host == pytest.approx(expected, rel=0.02)


@pytest.mark.parametrize(("pieces", "checkpointing"), [(1, False), (2, True)])
def test_planned_time_is_near_that_of_the_simulated_fetcher(pieces, checkpointing, tmp_path):
    flags = ["--batch-size", 256, "--grad-accum", pieces, "--activations", 0]
    flags += ["--activation-checkpointing"] if checkpointing else []
    rows = one_card(tmp_path, "8B", *flags)
    (row,) = (row for row in rows if row.setup[:3] == (3, "fp32", "param"))
    case = Case(MODELS["8B"], 1, so.Sharding(3), 32768 // pieces, pieces, checkpointing, True)
    counts = simulate(case, ONE_CARD)
    assert row.cost.seconds == pytest.approx(counts.seconds, rel=0.15)
    assert counts.passing_bytes <= row.peak < 2 * counts.passing_bytes


def test_prints_times_rates_and_wear(llama_7b, capsys):
    flags = "--model", llama_7b, "--gpus", 1, "--gpu-memory", 8, "--host-memory", 8
    flags += "--activations", 0, "--cuda-memory", 2
    slower, faster = (plan(capsys, *flags, "--disk-bandwidth", rate)["chosen"] for rate in (1, 2))
    assert slower["seconds"] == pytest.approx(2 * faster["seconds"], rel=0.01)
    text = printed(capsys, *flags, "--disk-bandwidth", 1)
    wear = slower["written"] / slower["seconds"] * 86400 / 1e12
    assert "disk 1." in text and f"writes {wear:.0f} TB a day" in text and "2.0 for CUDA" in text
    lines = [line.split() for line in text.split("\n\n")[1].splitlines()[1:]]
    order = [(line[-3] == "no", float(line[-2])) for line in lines if "full" in line]
    assert order == sorted(order) and len(order) > 5


def test_json_rows_stay_those_of_the_job_that_was_asked_for(capsys):
    flags = *TINY, "--gpus", 1, "--gpu-memory", 0.0017, "--host-memory", 0, "--activations", 0
    result = plan(capsys, *flags)
    released = {"stage", "precision", "offload", "state", "device", "host", "disk", "fits"}
    assert all(released <= row.keys() and not row["fits"] for row in result["rows"])
    names = [(row["stage"], row["precision"], row["offload"]) for row in result["rows"]]
    assert len(set(names)) == len(names)
    assert result["recommended"] is None
    assert result["chosen"]["fits"] and result["chosen"] in result["alternatives"]
    assert "--lora-rank 16" in result["command"]
    assert "a smaller job does" in printed(capsys, *flags)


def test_says_what_comes_nearest_where_nothing_fits(tmp_path, capsys):
    small_model(tmp_path, vocab_size=10**6)
    flags = "--model", tmp_path, "--gpus", 1, "--gpu-memory", 0.5, "--activations", 0.25
    result = plan(capsys, *flags)
    nearest = min(row["peak"] for row in result["rows"] + result["alternatives"])
    assert result["chosen"]["peak"] == nearest and not result["chosen"]["fits"]
    assert f"comes nearest, and lacks {nearest / 1e9 - 0.5:.2f} GB a GPU" in printed(capsys, *flags)


def test_accumulates_and_then_recomputes_before_it_narrows_the_state(tmp_path, capsys):
    flags = ["--model", small_model(tmp_path, num_hidden_layers=4), "--gpus", 1]
    flags += ["--seq-len", 1024, "--batch-size", 4]
    room = row_of(*flags).peak
    ways = []
    for _ in range(3):
        row = plan(capsys, *flags, "--gpu-memory", (room - 1) / 1e9)["recommended"]
        assert row["precision"] == "fp32" and row["peak"] < room
        ways.append((row["grad_accum"], row["activation_checkpointing"]))
        room = row["peak"]
    assert ways == [(2, False), (4, False), (2, True)]


def test_says_so_when_activations_cannot_be_estimated(tmp_path, capsys):
    transformers.ViTConfig(num_hidden_layers=1).save_pretrained(tmp_path)
    flags = "--model", tmp_path, "--gpus", 1, "--gpu-memory", 1
    result = plan(capsys, *flags)
    assert result["recommended"]["activations"] is None and result["command"] is None
    assert "Activations are extra" in printed(capsys, *flags)


@pytest.mark.parametrize(("width", "schemes"), [(500, [None, "w8", "w4"]), (501, [None, "w8"])])
def test_leaves_out_alternatives_that_the_model_cannot_take(width, schemes, tmp_path, capsys):
    flags = "--gpus", 1, "--gpu-memory", 1, "--activations", 0
    result = plan(capsys, "--model", small_model(tmp_path, intermediate_size=width), *flags)
    assert [row["quantize"] for row in result["alternatives"]] == schemes


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--optimizer lora-pro", "need --lora-rank"),
        ("--lora-rank 4 --optimizer lion --lora-moments factor", "the optimizer is lion"),
        ("--group-size 32", "needs --quantize"),
        ("--quantize w4 --group-size 24", "not a power of two"),
        ("--quantize w4 --group-size 64", "do not divide its width 352"),
        ("--batch-size 1", "leaves some of 2 ranks nothing"),
        ("--grad-accum 3", "raise --batch-size"),
        ("--seq-len 5000", "limit of 2048"),
        ("--gpu-memory 3", "CUDA takes 4 GB, which leaves nothing"),
        ("--disk-bandwidth 0", "not a finite number above 0"),
    ],
)
def test_refuses_in_one_line(flags, message, capsys):
    assert (
        main(["plan", "--model", "tiny", "--gpus", "2", "--gpu-memory", "9", *flags.split()]) == 2
    )
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


RECIPES = [
    case("--dtype fp32", 1, "fp32", "none", marks=slow),
    case("--grad-accum 2 --optimizer muon", 1, "int8+remainder8", "cpu"),
    case("--dtype fp16 --grad-accum 2 --optimizer sgd", 2, "bf16", "disk", marks=slow),
    case("--grad-accum 2", 3, "int8", "param"),
    case("--optimizer muon", 3, "fp32", "none", marks=slow),
    case("--lora-rank 4 --optimizer lora-pro", 3, "fp32", "param+disk", marks=slow),
    case("--activation-checkpointing --lora-rank 4 --optimizer adamw", 1, "fp32", "none"),
    case("--quantize w4 --lora-rank 4 --lora-moments factor", 1, "fp32", "none"),
    case("--quantize w8", 1, "int8+fp16", "none", marks=slow),
    case("--quantize a8w8 --optimizer lion", 0, "int8", "device", marks=slow),
    case("--optimizer adam-mini", 3, "fp32", "param", marks=slow),
    case("--quantize w4 --lora-rank 4 --activation-checkpointing", 3, "fp32", "param+disk"),
    case("--optimizer sgd", 2, "fp32", "cpu+disk", marks=slow),
    case("--optimizer lamb --dtype fp16", 3, "bf16", "none", marks=slow),
]


def run_python(script, shape, folder):
    """Returns the bytes of state, and the loss before and after."""
    torch.manual_seed(0)
    losses, scope = [], {}

    def batches():
        for _ in range(24):
            yield torch.arange(math.prod(shape)).view(shape) % 7
            losses.append(scope["loss"].item())

    scope["batches"] = batches()
    with contextlib.chdir(folder):
        exec(script, scope)
    return scope["optimizer"].state_bytes(), losses[0], losses[-1]


@pytest.mark.parametrize(("flags", "stage", "precision", "offload"), RECIPES)
def test_the_printed_python_trains(flags, stage, precision, offload, tmp_path):
    setup = {"stage": stage, "precision": precision, "offload": offload}
    row = row_of(*TINY, "--gpus", 1, "--activations", 0, *flags.split(), **setup)
    script, shape = recipes.python(row.job, row.setup), (4 // row.setup.grad_accum, 16)
    state, first, last = run_python(script, shape, tmp_path)
    assert state == row.memory.state and last < first - 0.1
    assert (tmp_path / "offload").is_dir() == ("disk" in offload)


@pytest.mark.parametrize(("flags", "stage", "precision", "offload"), RECIPES)
def test_the_printed_command_trains(flags, stage, precision, offload, tmp_path, monkeypatch):
    setup = {"stage": stage, "precision": precision, "offload": offload}
    row = row_of(*TINY, "--gpus", 1, "--activations", 0, *flags.split(), **setup)
    command = recipes.command(row.job, row.setup)
    sizes, state_bytes = [], so.AdamW.state_bytes
    monkeypatch.setattr(
        "sharded_optim.optimizers.base.ShardedOptimizer.state_bytes",
        lambda self: sizes.append(state_bytes(self)) or sizes[-1],
    )
    monkeypatch.chdir(tmp_path)
    short = ["--steps", "12" if "fp16" in flags else "2", "--eval-sequences", "1"]
    assert main([*shlex.split(command)[1:], *short]) == 0
    assert sizes[-1] == row.memory.state
    assert (tmp_path / "offload").is_dir() == ("disk" in offload)


@pytest.mark.parametrize(
    ("flags", "stage", "offload"),
    [
        ("--grad-accum 2", 2, "none"),
        ("--grad-accum 2", 3, "param"),
        ("--quantize a8w8", 3, "none"),
    ],
)
@slow
def test_the_printed_python_trains_on_several_ranks(ranks, flags, stage, offload, tmp_path):
    flags = *TINY, "--gpus", 3, "--batch-size", 6, "--activations", 0, *flags.split()
    row = row_of(*flags, stage=stage, offload=offload)
    results = ranks(3, run_python, recipes.python(row.job, row.setup), (1, 16), tmp_path)
    assert max(state for state, *_ in results) == row.memory.state
    assert all(last < first - 0.1 for _, first, last in results)


@pytest.mark.parametrize("flags", ["", "--quantize w4 --lora-rank 4"])
def test_the_printed_python_reads_streamed_weights_from_their_files(flags, tmp_path):
    real_model(small_model(tmp_path)).save_pretrained(tmp_path)
    flags = "--model", tmp_path, "--gpus", 1, "--activations", 0, *flags.split()
    row = row_of(*flags, stage=3, offload="param+disk")
    script = recipes.python(row.job, row.setup)
    assert 'device_map="meta"' in script and "so.Offload(params=True" in script
    state, first, last = run_python(script, (2, 16), tmp_path)
    assert state == row.memory.state and last < first - 0.1


@slow
def test_the_printed_command_runs_in_a_shell_on_two_ranks(tmp_path):
    row = row_of(*TINY, "--gpus", 2, "--batch-size", 3, stage=3, offload="param")
    command = recipes.command(row.job, row.setup)
    report, _ = finish(start(["sh", "-c", f"{command} --steps 2"], tmp_path))
    assert "2 cpu rank(s) at stage 3" in report
