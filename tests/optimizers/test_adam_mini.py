import copy

import pytest
import torch
import transformers
from adam_mini import Adam_mini
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import sharded_optim as so
from tests.oracles import FormulaAdamMini, by_head, by_row, plain_blocks
from tests.splitting import grid, part_of, whole
from tests.training import assert_same_on_all_ranks, flat, rank, sharding, whole_state, world

SETTINGS = {"lr": 0.01, "weight_decay": 0.1}
SIZES = {"vocab_size": 101, "hidden_size": 40, "intermediate_size": 52, "num_hidden_layers": 1}
NO_TOKENS = {"bos_token_id": None, "eos_token_id": None, "pad_token_id": None}


def build(kind, **config):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **{**SIZES, **NO_TOKENS, **config})
    auto = transformers.AutoModel if kind == "bert" else transformers.AutoModelForCausalLM
    return auto.from_config(config)


def llama(**config):
    """Five heads, which no world size here divides, and one for keys."""
    return build("llama", **{"num_attention_heads": 5, "num_key_value_heads": 1, **config})


def uneven_noise(shape):
    """Every row and every column has a scale of its own, so wrong blocks show."""
    noise = torch.randn(shape)
    for dim, size in enumerate(shape):
        noise *= 10 ** torch.rand(size).view(-1, *[1] * (len(shape) - dim - 1))
    return noise


def compare(model, twin, opt, exact, replica=None, replicas=None):
    """On given gradients: those of a key's bias are zero in theory, and noise in practice."""
    start = copy.deepcopy(list(twin.parameters()))
    replica, replicas = (rank(), world()) if replica is None else (replica, replicas)
    torch.manual_seed(1)
    for _ in range(10):
        for mine, theirs in zip(model.parameters(), twin.parameters(), strict=True):
            by_replica = torch.stack([uneven_noise(theirs.shape) for _ in range(replicas)])
            mine.grad, theirs.grad = part_of(by_replica[replica].clone(), mine), by_replica.mean(0)
        opt.step(), exact.step()
    weights = [whole(param) for param in model.parameters()]
    for mine, (name, theirs), first in zip(weights, twin.named_parameters(), start, strict=True):
        assert (mine - theirs).norm() < 1e-5 * (theirs - first).norm(), name
    assert_same_on_all_ranks(flat(weights))


def against_the_official_package(stage, tp):
    model = llama(tie_word_embeddings=stage == 1, attention_bias=True)
    twin, mesh = copy.deepcopy(model), grid(world() // tp, tp)
    if tp > 1:
        plan = {
            f"model.layers.*.{name}": ColwiseParallel() for name in ("*.[qkv]_proj", "mlp.up_proj")
        }
        plan |= {
            f"model.layers.*.{name}": RowwiseParallel() for name in ("*.o_proj", "*.down_proj")
        }
        parallelize_module(model, mesh["tp"], plan)
        assert model.model.layers[0].self_attn.q_proj.weight.to_local().shape == (20, 40)
    if stage == 3:
        fully_shard(model, mesh=mesh["dp"])
    opt = so.AdamMini(model, sharding=sharding(min(stage, 2)), **SETTINGS)
    exact = Adam_mini(twin.named_parameters(), dim=40, n_heads=5, verbose=False, **SETTINGS)
    replicas = (0, 1) if stage == 3 else (mesh["dp"].get_local_rank(), mesh["dp"].size())
    compare(model, twin, opt, exact, *replicas)


@pytest.mark.parametrize("stage", [0, 1, 2, 3])
@pytest.mark.parametrize(("size", "tp"), [(1, 1), (2, 1), (3, 1), (4, 1), (4, 2)])
def test_equals_the_official_package_on_a_llama(ranks, size, tp, stage):
    ranks(size, against_the_official_package, stage, tp)


def stacked(squares, rows_in_heads, size):
    return torch.cat([by_head(squares[:rows_in_heads], size), by_row(squares[rows_in_heads:])])


def interleaved(squares, size):
    return torch.cat([stacked(part, 2 * size, size) for part in squares.split(3 * size)])


class Lora(nn.Module):
    def __init__(self):
        super().__init__()
        self.head_dim, self.q_proj = 8, nn.Module()
        self.q_proj.base_layer = nn.Linear(40, 40)
        self.q_proj.lora_A = nn.ModuleDict({"default": nn.Linear(40, 4, bias=False)})
        self.q_proj.lora_B = nn.ModuleDict({"default": nn.Linear(4, 40, bias=False)})


def transposed_in_memory():
    model = llama()
    for param in model.parameters():
        param.data = param.data.t().contiguous().t()
    return model


def of_eight(squares):
    return by_head(squares, 8)


# Each model, and the tensors in it whose blocks are not the plain ones.
MODELS = {
    "gpt2": (
        lambda: build("gpt2", num_attention_heads=5, n_positions=16, add_cross_attention=True),
        {
            "crossattention.c_attn.weight": lambda x: stacked(x.T, 40, 8).T,
            "c_attn.weight": lambda x: stacked(x.T, 80, 8).T,
            "q_attn.weight": lambda x: by_head(x.T, 8).T,
            ("c_proj.weight", "c_fc.weight"): lambda x: by_row(x.T).T,
        },
    ),
    "bert": (
        lambda: build("bert", num_attention_heads=5, max_position_embeddings=16),
        {("query.weight", "key.weight"): of_eight},
    ),
    "phi3": (
        lambda: build("phi3", num_attention_heads=4, num_key_value_heads=2),
        {"qkv_proj.weight": lambda x: stacked(x, 60, 10)},
    ),
    "neox": (
        lambda: build("gpt_neox", num_attention_heads=5),
        {"query_key_value.weight": lambda x: interleaved(x, 8)},
    ),
    "bigcode": (
        lambda: build("gpt_bigcode", num_attention_heads=5, n_positions=16, multi_query=False),
        {"c_attn.weight": lambda x: interleaved(x, 8)},
    ),
    "wide heads": (
        lambda: llama(head_dim=16),
        {("q_proj.weight", "k_proj.weight"): lambda x: by_head(x, 16)},
    ),
    "transposed": (transposed_in_memory, {("q_proj.weight", "k_proj.weight"): of_eight}),
    "encoder layer": (
        lambda: nn.TransformerEncoderLayer(40, 5, 52),
        {"in_proj_weight": lambda x: stacked(x, 80, 8)},
    ),
    "unlike keys": (
        lambda: nn.MultiheadAttention(40, 5, kdim=12, vdim=20),
        {("q_proj_weight", "k_proj_weight"): of_eight},
    ),
    "lora": (Lora, {"base_layer.weight": of_eight}),
    "convolution": (lambda: nn.Sequential(nn.Conv2d(9, 30, 3), nn.GroupNorm(3, 30)), {}),
}


def against_the_formula(name, stage):
    make, special = MODELS[name]
    torch.manual_seed(0)
    model = make()
    twin = copy.deepcopy(model)

    def average(name, squares):
        ways = [way for ending, way in special.items() if name.endswith(ending)]
        return ways[0](squares) if ways else plain_blocks(name, squares)

    if stage == 3:
        fully_shard(model, mesh=grid(world(), 1)["dp"])
    opt = so.AdamMini(model, sharding=sharding(min(stage, 2)), **SETTINGS)
    names = {param: name for name, param in twin.named_parameters()}
    exact = FormulaAdamMini(twin.parameters(), names, average, **SETTINGS)
    compare(model, twin, opt, exact, *((0, 1) if stage == 3 else ()))


@pytest.mark.parametrize(("size", "stage"), [(1, 1), (2, 1), (3, 2), (3, 3)])
@pytest.mark.parametrize("name", MODELS)
def test_equals_the_formula(ranks, name, size, stage):
    if (name, stage) == ("transposed", 3):
        pytest.skip("FSDP2 refuses such weights")
    ranks(size, against_the_formula, name, stage)


@pytest.mark.parametrize("name", ["gpt2", "bert", "phi3", "neox", "wide heads", "encoder layer"])
def test_named_parameters_get_the_blocks_of_their_model(name):
    options = {"add_cross_attention": False, "num_attention_heads": 5}
    model = build("gpt2", **options) if name == "gpt2" else MODELS[name][0]()
    heads = {"n_heads": 4, "n_kv_heads": 2} if name == "phi3" else {"dim": 40, "n_heads": 5}
    from_names = so.AdamMini(model.named_parameters(), **heads)
    from_modules = so.AdamMini(model)
    assert from_names.describe_blocks() == from_modules.describe_blocks()
    assert [s.treatment.blocks for s in from_names._engine.slots] == [
        s.treatment.blocks for s in from_modules._engine.slots
    ]


def test_blocks_are_listed_and_can_be_overridden():
    rules = {
        "*.k_proj.weight": "row",
        "*.mlp.up*": "element",
        "*.mlp.*": "column",
        "lm_head.weight": "tensor",
    }
    opt = so.AdamMini(torch.compile(llama()), blocks={f"*{k}": v for k, v in rules.items()})
    listed = {name.split(".")[-2]: tuple(entry) for name, entry in opt.describe_blocks().items()}
    assert listed == {
        "embed_tokens": ("row", 101, True),
        "q_proj": ("head", 5, True),
        "k_proj": ("row", 8, True),
        "v_proj": ("row", 8, True),
        "o_proj": ("row", 40, True),
        "gate_proj": ("column", 40, True),
        "up_proj": ("element", 52 * 40, True),
        "down_proj": ("column", 52, True),
        "input_layernorm": ("tensor", 1, False),
        "post_attention_layernorm": ("tensor", 1, False),
        "norm": ("tensor", 1, False),
        "lm_head": ("tensor", 1, True),
    }
    opt.preinitialize()
    size = sum(param.numel() for param in opt.param_groups[0]["params"])
    assert opt.state_bytes() == 4 * (size + sum(count for _, count, _ in listed.values()))


def test_names_are_matched_by_whole_parts():
    model = nn.ModuleDict(
        {name: nn.Linear(6, 6, bias=False) for name in ("adaln", "keyword", "debias")}
    )
    assert set(so.AdamMini(model).describe_blocks().values()) == {("row", 6, True)}


@pytest.mark.parametrize("name", ["left", "qkv"])
def test_an_unknown_projection_gets_a_block_for_each_neuron(name):
    model = nn.ModuleDict({"attention": nn.ModuleDict({name: nn.Linear(8, 24)})})
    assert so.AdamMini(model).describe_blocks()[f"attention.{name}.weight"] == ("row", 24, True)


def test_a_declared_split_does_not_change_the_blocks_of_a_fused_projection_unasked():
    model = nn.ModuleDict({"qkv_proj": nn.Linear(8, 24)})
    model.qkv_proj.weight.tensor_model_parallel, model.qkv_proj.weight.partition_dim = True, 0
    with pytest.raises(ValueError, match="declares a split"):
        so.AdamMini(model, n_heads=2)
    so.AdamMini(model, blocks={"*.weight": "row"})


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (
            lambda m: so.AdamMini(m, head_dim=7),
            r"q_proj.weight' does not split.*7 does not divide 40",
        ),
        (lambda m: so.AdamMini(m, head_dim=10), r"k_proj.weight' does not split"),
        (lambda m: so.AdamMini(m, n_heads=3), r"q_proj.weight' does not split"),
        (lambda m: so.AdamMini(m.named_parameters()), r"q_proj.weight'.*pass head_dim or n_heads"),
        (lambda m: so.AdamMini(m.parameters()), "needs names"),
        (lambda m: so.AdamMini(m, blocks={"*.qproj.*": "row"}), r"blocks\[.*matches no param"),
        (lambda m: so.AdamMini(m, blocks={"*": "rows"}), "'element', 'tensor', 'row'"),
        (lambda m: so.AdamMini(m, blocks={"*norm*": "row"}), "layernorm.weight' is no matrix"),
        (lambda m: so.AdamMini(m, n_heads=0), "n_heads must be"),
        (lambda m: so.AdamMini(m, l2=0.1), "neither l2 nor amsgrad"),
        (lambda m: so.AdamMini(m, params=[nn.Parameter(torch.ones(1))]), "needs a name"),
    ],
)
def test_mistakes_are_named(make, message):
    with pytest.raises(ValueError, match=message):
        make(llama())


def test_codegens_order_is_not_taken_for_phi3s():
    blocks = so.AdamMini(build("codegen", num_attention_heads=4, rotary_dim=4)).describe_blocks()
    assert {its.kind for name, its in blocks.items() if "qkv_proj" in name} == {"row"}


def test_state_of_other_blocks_or_another_rule_is_refused():
    model = nn.Linear(8, 8)
    makers = [
        lambda: so.AdamMini(model),
        lambda: so.AdamMini(model, blocks={"weight": "column"}),
        lambda: so.AdamW(model.parameters(), weight_decay=0),
    ]
    for number, make in enumerate(makers):
        opt = make()
        opt.preinitialize()
        for other in makers[:number] + makers[number + 1 :]:
            with pytest.raises(ValueError, match="the rule and the blocks that it was saved with"):
                other().load_state_dict(whole_state(opt))


def test_bytes_a_parameter():
    model = llama(hidden_size=320, intermediate_size=864, vocab_size=1000).bfloat16()
    opt = so.AdamMini(model, precision=so.Precision("int8", master="remainder8"))
    opt.preinitialize()
    assert 2 < opt.state_bytes() / model.num_parameters() <= 2.05


def test_quiet_rows_beside_loud_ones_take_no_long_steps():
    """Four rows share each scale of the first moment."""
    pair = [nn.Linear(64, 64, bias=False) for _ in range(2)]
    precisions = so.Precision("int8"), None
    opts = [so.AdamMini(m, lr=1.0, precision=p) for m, p in zip(pair, precisions, strict=True)]
    torch.manual_seed(0)
    largest = torch.zeros(2)
    for _ in range(300):
        grad = torch.randn(64, 64) * 10 ** -(torch.arange(64.0) * 2.1 % 8)[:, None]
        for layer, opt in zip(pair, opts, strict=True):
            layer.weight.data.zero_()
            layer.weight.grad = grad
            opt.step()
        largest = largest.maximum(torch.stack([layer.weight.abs().max() for layer in pair]))
    assert largest[0] < 1.5 * largest[1]
