"""`train` on conversations, against TRL's `SFTTrainer`."""

import json
from pathlib import Path

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import transformers
import trl

from sharded_optim.cli import models
from sharded_optim.cli.data.sequences import model_inputs
from tests.cli.test_cli import held_out, metrics, train_on_these_ranks
from tests.cli.test_train_data import END, in_an_empty_folder, loaded, refusal, shown  # noqa: F401

TEMPLATES = Path(trl.__file__).with_name("chat_templates")
TURNS = [
    ("What is the capital of France?", "Paris."),
    ("Add two numbers.", "def add(a, b):\n\n    return a + b\n"),
    ("Greet me in German", "Schöne Grüße!"),
    ("Count to five.", "\n1, 2, 3, 4, 5"),
    ("Who wrote Emma?", "Jane Austen wrote it, and it appeared in 1815."),
]


def says(role, content, **more):
    return {"role": role, "content": content, **more}


def exchange(*turns):
    return [says(*pair) for turn in turns for pair in zip(("user", "assistant"), turn, strict=True)]


CHATS = [
    [says("system", "Be brief.")] * (n % 2) + exchange(*(TURNS * 2)[n : n + 1 + n % 3])
    for n in range(5)
]
SHAPES = {
    "messages": [{"messages": chat} for chat in CHATS],
    "completions": [{"prompt": chat[:-1], "completion": chat[-1:]} for chat in CHATS],
}


def write(records, name="chat.jsonl"):
    Path(name).write_text("".join(json.dumps(record) + "\n" for record in records))
    return f"--data={Path(name).absolute()}"


def with_template(template):
    """Saves the tiny model with that chat template, or with TRL's copy of the one so named."""
    torch.manual_seed(0)
    model, tokenizer = models.load("tiny", torch.float32)
    tokenizer.bos_token = END
    is_name = template and "{" not in template
    tokenizer.chat_template = (TEMPLATES / f"{template}.jinja").read_text() if is_name else template
    for part in (model, tokenizer):
        part.save_pretrained("model")
    return str(Path("model").absolute())


def sft_trainer(model, records):
    """Its one step takes all of the records."""
    arguments = trl.SFTConfig(
        "sft",
        assistant_only_loss="messages" in records[0],
        per_device_train_batch_size=len(records),
        max_steps=1,
        logging_steps=1,
        bf16=False,
        use_cpu=True,
        save_strategy="no",
        model_init_kwargs={"dtype": torch.float32},
        disable_tqdm=True,
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    data = datasets.Dataset.from_list(records)
    return trl.SFTTrainer(model, arguments, train_dataset=data, processing_class=tokenizer)


def assert_same_tokens_and_mask(flags, theirs):
    ours = [model_inputs([row]) for row in loaded(*flags, "--eval-data=chat.jsonl").train]
    for key in ("input_ids", "labels"):
        assert [inputs[key][0].tolist() for inputs in ours] == list(theirs.train_dataset[key])


@pytest.mark.parametrize(
    ("model", "shape", "split"),
    [
        (None, "messages", "--grad-accum=2"),
        (None, "completions", "--stage=3 --grad-accum=3 --activation-checkpointing"),
        pytest.param("HuggingFaceTB/SmolLM2-135M-Instruct", "messages", "", marks=pytest.mark.slow),
    ],
)
def test_two_ranks_have_trls_mask_and_first_loss(ranks, model, shape, split, tmp_path):
    model = model or with_template("smollm2")
    flags = [write(SHAPES[shape]), f"--model={model}"]
    theirs = sft_trainer(model, SHAPES[shape])
    assert_same_tokens_and_mask(flags, theirs)
    theirs.train()
    first = theirs.state.log_history[0]
    flags += [f"--eval-data={tmp_path}/chat.jsonl", f"--output={tmp_path}/run", *split.split()]
    report = ranks(2, train_on_these_ranks, flags, ["--epochs=1", "--batch-size=5"])[0]
    (ours,) = metrics(tmp_path / "run")
    assert ours["loss"] == pytest.approx(first["loss"], abs=1e-4)
    assert ours["grad_norm"] == pytest.approx(first["grad_norm"], rel=1e-4)
    before, after = held_out(report)
    assert before == pytest.approx(first["loss"], abs=1e-4) and after < before


@pytest.mark.parametrize("template", ["llama3", "qwen2_5"])
def test_other_templates_give_trls_mask(template):
    model = with_template(template)
    flags = [write(SHAPES["messages"]), f"--model={model}"]
    assert_same_tokens_and_mask(flags, sft_trainer(model, SHAPES["messages"]))


def test_strings_go_through_the_template_or_without_one_are_joined():
    Path("pairs.csv").write_text("Prompt,Completion\n2+2?,4\nUnanswered,\n")
    expected = {"text": f"user: 2+2?{END}assistant: 4{END}", "trained": f"4{END}"}
    assert shown("--data=pairs.csv") == [expected]
    model = with_template(None)
    assert shown("--data=pairs.csv", "--model", model) == [expected | {"text": f"2+2?4{END}"}]
    records = [{"prompt": asked, "completion": answer} for asked, answer in TURNS]
    assert_same_tokens_and_mask([write(records), "--model", model], sft_trainer(model, records))


def test_an_answer_that_the_template_later_rewrites_is_trained_as_it_is_written():
    first, second = "<think>\nHm.\n</think>\n\nOne.", "<think>\nAh.\n</think>\n\nTwo."
    data = write([{"messages": exchange(("a", first), ("b", second))}])
    examples = shown(data, "--model", with_template("qwen3"))
    assert [e["trained"] for e in examples] == [f"{text}<|im_end|>\n" for text in (first, second)]
    assert "One." in examples[1]["text"] and "Hm." not in examples[1]["text"]


def test_tools_parts_and_weights_from_parquet_and_json():
    call = {"type": "function", "function": {"name": "add", "arguments": {"a": 1}}}
    messages = [
        *(says("user", "a"), says("assistant", "Wrong.", weight=0), says("user", "b")),
        *(says("assistant", None, tool_calls=[call]), says("tool", "RESULT")),
        says("assistant", "Right."),
    ]
    record = {"id": 1, "turns": messages, "tools": '[{"name": "TOOL"}]'}
    schema = pa.schema([(key, pa.array([value]).type) for key, value in record.items()])
    pq.write_table(pa.Table.from_pylist([record], schema), "chat.parquet")
    messages[-1]["content"] = [{"type": "text", "text": text} for text in ("Rig", "ht.")]
    write([record])
    flags = ["--model", with_template("qwen2_5"), "--text-field=turns"]
    example, again = shown(*flags, "--data", "chat.parquet", "chat.jsonl")
    assert example == again and all(word in example["text"] for word in ("TOOL", "RESULT", "Wrong"))
    assert example["trained"] == (
        '<tool_call>\n{"name": "add", "arguments": {"a": 1}}\n</tool_call><|im_end|>\n'
        "Right.<|im_end|>\n"
    )


def test_what_the_length_cuts_off_is_reported(capsys):
    turns = [("a", "b"), ("a", "b" * 200), ("a" * 200, "b"), ("a", "c")]
    data = write([*({"messages": exchange(turn)} for turn in turns), {"messages": []}])
    assert [len(row) for row in loaded(data).train] == [21, 220, 220]
    cut = loaded(data, "--seq-len=30")
    assert [len(row) for row in (*cut.train, *cut.held_out)] == [21, 30, 21]
    assert [e["trained"] for e in shown(data, "--seq-len=30")][1:3] == ["b" * 11, ""]
    empty, too_long = cut.warnings
    assert "1 empty record" in empty
    assert all(part in too_long for part in ("2 of the 4", "1 of those", "--seq-len 220"))
    assert "0 conversation(s) with an answer" in refusal(capsys, data, "--seq-len=19")


MOVES_THE_SYSTEM_MESSAGE = (
    "{% for m in messages[1:] %}{{ messages[0].content if loop.last and m.role == 'user' }}"
    "{{ m.content }}{% endfor %}"
)


@pytest.mark.parametrize(
    ("template", "messages", "message"),
    [
        (None, CHATS[0], "has no chat template"),
        ("gemma", CHATS[1], "System role not supported"),
        (MOVES_THE_SYSTEM_MESSAGE, CHATS[1], "rewrites the messages before an answer"),
        ("smollm2", [says("user", "a"), says("assistant", "", tool_calls=[{}])], "would drop"),
        ("smolvlm", CHATS[0], "leaves out the answer's text"),
        ("smollm2", [says("user", "a")], "has no answer to train on"),
        ("smollm2", [*CHATS[0], says("Assistant", "a")], "message 3 of 'messages' has the role"),
        ("smollm2", [{"from": "human", "value": "a"}], "has no 'role'"),
        ("smollm2", [says("user", [{"type": "image"}])], "has no text under 'content'"),
        ("smollm2", ["a", "b"], "is not a list of messages"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_a_bad_conversation_is_named(template, messages, message, capsys):
    data, model = write([{"messages": None}, {"messages": messages}]), with_template(template)
    capsys.readouterr()
    line = refusal(capsys, data, "--model", model)
    assert "chat.jsonl, line 2" in line and message in line
