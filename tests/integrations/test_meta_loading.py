"""A model on the meta device gets the values that it would have had if it had been loaded whole."""

import contextlib
import json
import logging
from unittest import mock

import accelerate
import peft
import pytest
import safetensors.torch
import torch
import transformers
from torch import nn

import sharded_optim as so
from sharded_optim.model import whole_weights
from tests.examples import run_example
from tests.integrations.frameworks import language_model, with_adapters
from tests.integrations.test_dropin import PARAMS, config, start, train, whole
from tests.training import Net, assert_same_on_all_ranks, rank

ON_META = {"device_map": "meta", "use_kernels": False}
TOKENS = torch.arange(12)[None]


def on_meta(make):
    with torch.device("meta"):
        return make()


def assert_same_weights(model, expected):
    torch.testing.assert_close(
        whole_weights.gather(model, keep=True), expected.state_dict(), rtol=0, atol=0
    )


def trains_as_if_loaded_whole(folder, stage, keys):
    settings = config(stage, None, **keys)

    def trained(model, **arguments):
        optimizer = torch.optim.AdamW(model.parameters(), **PARAMS)
        model.last.bias.register_hook(torch.zeros_like)
        return whole(train(start(settings, model, optimizer=optimizer, **arguments)[0], 2))

    expected = trained(Net(seed=1))
    for source in ("model.safetensors", "checkpoints"):
        assert torch.equal(trained(on_meta(Net), weights=folder / source), expected)
    assert torch.equal(trained(Net(seed=rank()), weights=folder), expected)


@pytest.fixture(scope="module")
def net_files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("net")
    safetensors.torch.save_model(Net(seed=1), folder / "model.safetensors")
    start(config(0), Net(seed=1))[0].save_checkpoint(folder / "checkpoints")
    return folder


@pytest.mark.parametrize(
    ("size", "stage", "keys"),
    [
        (2, 3, {}),
        (2, 2, {"bf16": {"enabled": True}}),
        pytest.param(3, 3, {"bf16": {"enabled": True}}, marks=pytest.mark.slow),
        pytest.param(1, 3, {}, marks=pytest.mark.slow),
    ],
)
def test_any_module_loads_from_safetensors_and_checkpoints(ranks, net_files, size, stage, keys):
    ranks(size, trains_as_if_loaded_whole, net_files, stage, keys)


def experts_model():
    torch.manual_seed(0)
    shape = transformers.MixtralConfig(
        vocab_size=37,
        hidden_size=16,
        intermediate_size=16,
        num_hidden_layers=2,
        num_attention_heads=2,
        num_key_value_heads=2,
        num_local_experts=11,  # "10" sorts before "2".
    )
    return transformers.MixtralForCausalLM(shape)


def loads_as_from_pretrained(folder):
    auto = transformers.AutoModelForCausalLM
    expected = auto.from_pretrained(folder)
    built = on_meta(lambda: auto.from_config(transformers.AutoConfig.from_pretrained(folder)))
    for model in (built, auto.from_pretrained(folder, **ON_META)):
        engine = start(config(3), model.eval(), weights=folder)[0]
        assert_same_weights(model, expected)
        torch.testing.assert_close(engine(TOKENS).logits, expected(TOKENS).logits)
    model.save_pretrained(folder / "again")
    torch.distributed.barrier()
    assert_same_weights(auto.from_pretrained(folder / "again"), expected)


@pytest.mark.parametrize("make_model", [language_model, experts_model])
def test_a_transformers_model_loads_as_from_pretrained(ranks, make_model, tmp_path):
    make_model().save_pretrained(tmp_path, max_shard_size="20KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    ranks(2, loads_as_from_pretrained, tmp_path)


def with_a_new_head_and_adapters(folder):
    torch.manual_seed(rank())
    auto = transformers.AutoModelForSequenceClassification
    lora = peft.LoraConfig(r=3, target_modules=["q_proj"], task_type="SEQ_CLS")
    model = peft.get_peft_model(auto.from_pretrained(folder, **ON_META), lora)
    with mock.patch.object(logging.getLogger("sharded_optim"), "warning") as warning:
        engine = start(config(3), model, weights=folder)[0]
    assert rank() > 0 or "lora_A" in str(warning.call_args_list)
    with so.gathered(model), torch.no_grad():
        hidden = engine(TOKENS, output_hidden_states=True).hidden_states[-1]
        torch.testing.assert_close(hidden, language_model().model(TOKENS).last_hidden_state)
        for name, param in model.named_parameters():
            if "lora_A" in name or "score" in name:
                assert 0.05 < param.std() < 0.2, name


def test_what_the_files_lack_starts_as_in_a_new_model(ranks, tmp_path):
    language_model().save_pretrained(tmp_path)
    ranks(2, with_a_new_head_and_adapters, tmp_path)


def test_a_tensor_that_the_files_lack_keeps_its_values_only_if_that_is_meant(tmp_path):
    (saved := normalised())(torch.randn(4, 3))
    for lacking, builds_empty in (("0.bias", False), ("1.running_mean", True)):
        entries = {name: t for name, t in saved.state_dict().items() if name != lacking}
        safetensors.torch.save_file(entries, tmp_path / "model.safetensors")
        with accelerate.init_empty_weights() if builds_empty else contextlib.nullcontext():
            model = normalised()
        with pytest.raises(ValueError, match=f"lacks '{lacking}', which would keep"):
            start(config(2), model, weights=tmp_path)
    safetensors.torch.save_model(saved, tmp_path / "model.safetensors")
    with accelerate.init_empty_weights():
        model = normalised()
    head = model.append(nn.Linear(3, 1))[2].weight.clone()
    start(config(2), model, weights=tmp_path)
    assert torch.equal(model[2].weight, head) and torch.equal(model[0].bias, saved[0].bias)


@pytest.mark.parametrize("keywords", [ON_META, {}], ids=["meta", "whole"])
def test_a_head_is_new_only_if_the_files_are_of_another_class(keywords, tmp_path):
    language_model().save_pretrained(tmp_path)
    auto = transformers.AutoModelForSequenceClassification
    start(config(2), classifier := auto.from_pretrained(tmp_path, **keywords), weights=tmp_path)
    assert_same_weights(classifier.model, language_model().model)
    classifier.save_pretrained(tmp_path / "trained")
    with pytest.raises(ValueError, match=r"lacks 'score\.weight'"):
        start(config(2), auto.from_pretrained(tmp_path / "trained", **keywords), weights=tmp_path)


@pytest.mark.parametrize("how", ["from_pretrained", "without the config's mark", "load_adapter"])
@pytest.mark.filterwarnings("ignore:.*copying from a non-meta parameter")
def test_a_trained_adapter_on_meta_is_not_drawn_anew(how, tmp_path):
    language_model().save_pretrained(tmp_path / "base")
    with_adapters().save_pretrained(tmp_path / "adapter")
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base", **ON_META)
    if how == "load_adapter":
        model.load_adapter(str(tmp_path / "adapter"))
    else:
        model = peft.PeftModel.from_pretrained(model, tmp_path / "adapter", is_trainable=True)
    if how == "without the config's mark":
        vars(model.peft_config["default"]).pop("_peft_version_missing", None)
    with pytest.raises(ValueError, match="is of a saved adapter"):
        start(config(2), model, weights=tmp_path / "base")


def following_the_docs(folder):
    names = {"so": so, "transformers": transformers, "torch": torch, "rank": rank()}
    with contextlib.chdir(folder):
        names = run_example("stage-3", "Load only each rank's part", **names, folder="model")
        assert_same_weights(names["model"], language_model())
        run_example("stage-3", "Edit on one rank for all", **names)
    expected = language_model()
    expected.lm_head.weight.data[0] = 0
    assert_same_weights(names["model"], expected)


def test_the_examples_in_the_docs(ranks, tmp_path):
    language_model().save_pretrained(tmp_path / "model")
    ranks(2, following_the_docs, tmp_path)


def saving_while_a_rank_is_elsewhere(folder):
    model = start(config(3), language_model())[0].module
    if rank() == 0:
        model.save_pretrained(folder)
    torch.distributed.barrier()
    assert_same_weights(transformers.LlamaForCausalLM.from_pretrained(folder), language_model())


def test_one_rank_may_call_save_pretrained(ranks, tmp_path):
    ranks(2, saving_while_a_rank_is_elsewhere, tmp_path)


def normalised():
    model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3))
    model.register_buffer("table", torch.rand(3), persistent=False)
    return model


def with_real_buffers(folder):
    with accelerate.init_empty_weights():
        model = normalised()
    start(config(3), model, weights=folder)
    saved = safetensors.torch.load_file(folder / "model.safetensors")
    torch.testing.assert_close(whole_weights.gather(model, keep=True), saved, rtol=0, atol=0)
    assert_same_on_all_ranks(model.table)
    with pytest.raises(ValueError, match="lacks 'table'"):
        start(config(3), on_meta(normalised), weights=folder)


def test_buffers_are_loaded_or_kept(ranks, tmp_path):
    model = normalised()
    model(torch.randn(4, 3))
    safetensors.torch.save_model(model, tmp_path / "model.safetensors")
    ranks(2, with_real_buffers, tmp_path)


def with_unfit_files(folder):
    model = on_meta(language_model)
    for name, message in (
        (None, "pass weights="),
        ("nowhere", "has no weights"),
        ("good" if rank() == 0 else "nowhere", "has no weights"),
        ("short.safetensors", "is damaged"),
        ("lacking.safetensors", "lacks 'model.norm.weight'"),
        ("wider.safetensors", r"'model.norm.weight' is .* \(24,\) in the model, and .* \(25,\)"),
        ("fp8.safetensors", "float8"),
        ("other.safetensors", "another model"),
        ("part", "model-2.safetensors"),
    ):
        with pytest.raises((ValueError, FileNotFoundError), match=message):
            start(config(3), model, weights=name and folder / name)
    with accelerate.init_empty_weights():  # It unties the head, which must not start at random.
        untied = language_model()
    with pytest.raises(ValueError, match=r"lacks 'lm_head\.weight'"):
        start(config(3), untied, weights=folder / "good")
    start(config(3), model, weights=folder / "good")
    assert_same_weights(model, language_model())


def test_files_that_do_not_fit_are_refused_on_all_ranks(ranks, tmp_path):
    language_model().save_pretrained(tmp_path / "good")
    good = tmp_path / "good/model.safetensors"
    (tmp_path / "short.safetensors").write_bytes(good.read_bytes()[:-4])
    rest = safetensors.torch.load_file(good)
    norm = rest.pop("model.norm.weight")
    for name, entries in {
        "lacking": rest,
        "wider": rest | {"model.norm.weight": torch.ones(25)},
        "fp8": rest | {"model.norm.weight": norm.to(torch.float8_e4m3fn)},
        "other": {"weight": norm},
    }.items():
        safetensors.torch.save_file(entries, tmp_path / f"{name}.safetensors")
    (tmp_path / "part").mkdir()
    index = {"weight_map": {"model.norm.weight": "model-2.safetensors"}}
    (tmp_path / "part/model.safetensors.index.json").write_text(json.dumps(index))
    ranks(2, with_unfit_files, tmp_path)
