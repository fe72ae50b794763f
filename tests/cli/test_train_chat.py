"""`train` on conversations, against TRL's `SFTTrainer`."""

import csv
import json
import re
import tracemalloc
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


def with_template(template, stops=("<|im_end|>", "<|eot_id|>")):
    """Saves the tiny model with that chat template, or with TRL's copy of the one so named."""
    torch.manual_seed(0)
    model, tokenizer = models.load("tiny", torch.float32)
    tokenizer.bos_token = END
    tokenizer.add_tokens(list(stops), special_tokens=True)
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    model.generation_config.eos_token_id = tokenizer.convert_tokens_to_ids([END, *stops])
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
    assert "1 empty record" in capsys.readouterr().err
    empty, too_long = cut.warnings
    assert "1 empty record" in empty
    assert all(part in too_long for part in ("2 of the 4", "1 of those", "--seq-len 220"))
    assert "0 conversation(s) with an answer" in refusal(capsys, data, "--seq-len=19")


ADD = {"name": "add", "arguments": {"a": 1}}
CALL = {"type": "function", "function": ADD}
TOOL = {"type": "function", "function": {"name": "add", "description": "Adds."}}
SYSTEM = says("system", "Be brief.")
WITH_TOOLS = {
    "messages": [
        *(SYSTEM, says("user", "a"), says("assistant", "", tool_calls=[CALL])),
        *(says("tool", "2"), says("assistant", "b")),
    ],
    "tools": [TOOL],
}


def share_gpt(*turns):
    return [{"from": role, "value": value} for role, value in turns]


def parts(**values):
    return [{"type": kind, "value": value} for kind, value in values.items()]


@pytest.mark.parametrize(
    ("record", "plain"),
    [
        ({"instruction": "a", "input": "", "output": "b"}, {"messages": exchange(("a", "b"))}),
        (
            {"instruction": "c", "input": "d", "output": "e", "history": [["a", "b"]]}
            | {"system": "Be brief."},
            {"messages": [SYSTEM, *exchange(("a", "b"), ("c\nd", "e"))]},
        ),
        (
            {"prompt": "a", "input": "b", "completion": "c", "label": True},
            {"messages": exchange(("a\nb", "c"))},
        ),
        (
            {"prompt": [says("user", "a")], "completion": [says("assistant", "b")]}
            | {"system": "Be brief."},
            {"messages": [SYSTEM, *exchange(("a", "b"))]},
        ),
        (
            {
                "conversations": share_gpt(
                    *(("human", "a"), ("function_call", json.dumps(ADD))),
                    *(("observation", "2"), ("gpt", "b")),
                ),
                "system": "Be brief.",
                "tools": json.dumps([TOOL["function"]]),
            },
            WITH_TOOLS,
        ),
        (
            {
                "messages": [
                    *(SYSTEM, says("user", "a")),
                    says("assistant", None, function_call=ADD | {"arguments": '{"a": 1}'}),
                    *(says("function", "2"), says("assistant", "b")),
                ],
                "functions": [TOOL["function"]],
            },
            WITH_TOOLS,
        ),
        (
            {
                "messages": [
                    says("user", parts(text="a"), loss_weight=0.0),
                    says("assistant", parts(reasoning="b", text="c", tool_call=json.dumps(ADD))),
                ]
            },
            {
                "messages": [
                    says("user", "a"),
                    says("assistant", "c", reasoning_content="b", tool_calls=[CALL]),
                ]
            },
        ),
    ],
)
def test_each_layout_gives_what_the_template_makes_of_its_messages(record, plain, capsys):
    model = with_template("qwen3" if "reasoning" in str(plain) else "qwen2_5")
    write([record], "chat.txt")
    with open("chat.csv", "w", newline="") as file:
        cells = [v if isinstance(v, str) else json.dumps(v) for v in record.values()]
        csv.writer(file).writerows([map(str.title, record), cells])
    capsys.readouterr()
    examples = shown("--model", model, "--data", "chat.txt", "chat.csv")
    assert not capsys.readouterr().err
    tokenizer = models.load_tokenizer(model)
    text = tokenizer.apply_chat_template(plain["messages"], plain.get("tools"), tokenize=False)
    answers = re.findall(r"<\|im_start\|>assistant\n(.*?<\|im_end\|>\n)", text, re.DOTALL)
    assert examples == [{"text": text, "trained": "".join(answers)}] * 2


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ({"label": False}, "False under 'label', which marks an answer to avoid"),
        ({"kto_tag": "FALSE"}, "marks an answer to avoid"),
        ({"messages": CHATS[2][:-1], "chosen": "a", "rejected": "b"}, "is a preference pair"),
        ({"images": ["a.png"]}, "takes only text"),
        ({"input": "1 and 2"}, "under 'input', which its messages lack"),
        ({"system": "Be a pirate."}, "under 'system', which its messages lack"),
        ({"history": ["a", "b"]}, "under 'history'"),
        ({"tools": [TOOL]}, "leaves out the list of tools"),
    ],
)
def test_a_key_that_would_be_lost_is_refused(more, message, capsys):
    line = refusal(capsys, write([{"messages": CHATS[1]}, {"messages": CHATS[1]} | more]))
    assert "chat.jsonl, line 2" in line and message in line


def test_calls_from_parquet_do_not_get_each_others_arguments():
    calls = [{"function": {"name": "f", "arguments": {key: 1}}} for key in "ab"]
    record = {"messages": [says("user", "a"), says("assistant", "", tool_calls=calls)]}
    pq.write_table(pa.Table.from_pylist([record]), "chat.parquet")
    (example,) = shown("--data=chat.parquet", "--model", with_template("qwen2_5"))
    assert re.findall(r'"arguments": (.*)}', example["trained"]) == ['{"a": 1}', '{"b": 1}']


def test_a_template_that_takes_arguments_as_json_gets_them_so():
    template = (
        "{% for m in messages %}{{ m.content }}{% for call in m.tool_calls %}"
        "{{ call.function.name + call.function.arguments }}{% endfor %}{{ eos_token }}{% endfor %}"
    )
    data = write([{"messages": [says("user", "a"), says("assistant", "", tool_calls=[CALL])]}])
    (example,) = shown(data, "--model", with_template(template))
    assert example["trained"] == 'add{"a": 1}' + END


def template_of(turn, cue):
    asking = "{% if add_generation_prompt %}" + cue + "{% endif %}"
    return "{% for m in messages %}" + turn + "{% endfor %}" + asking


@pytest.mark.parametrize(
    ("template", "stops", "expected"),
    [
        (
            template_of("<|{{ m.role }}|>{{ m.content }}", "<|assistant|>"),
            ["<|user|>"],
            ["b<|user|>d<|user|>"],
        ),
        (
            template_of("{{ m.role }}: {{ m.content }} ", "assistant: "),
            [],
            [f"b {END}", f"d {END}"],
        ),
        ("smollm2", [], [f"b<|im_end|>\nd<|im_end|>\n{END}"]),
    ],
    ids=["the next header", "no ending", "a tag that does not stop the model"],
)
def test_every_answer_trains_the_model_to_stop(template, stops, expected):
    data = write([{"messages": exchange(("a", "b"), ("c", "d"))}])
    examples = shown(data, "--model", with_template(template, stops))
    assert [example["trained"] for example in examples] == expected


def test_a_tool_call_ends_in_the_header_of_its_result():
    model = with_template("glm4moe", ["<|user|>", "<|observation|>"])
    (example,) = shown(write([WITH_TOOLS]), "--model", model)
    assert "</tool_call><|observation|>" in example["trained"]
    assert (
        example["trained"].endswith("b<|user|>") and example["text"].count("<|observation|>") == 1
    )


def test_a_conversation_takes_memory_in_proportion_to_its_length():
    def peak(turns):
        data = write([{"messages": exchange(("a" * 100, "b" * 100)) * turns}])
        tracemalloc.start()
        (example,) = shown(data)
        size = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert example["trained"] == ("b" * 100 + END) * turns
        return size

    peak(1)  # So that imports do not count.
    assert peak(40) < 5 * peak(10)


def test_a_run_of_data_version_2_keeps_its_tokens_and_its_held_out_tenth():
    """The fingerprints are those that ae7b0e5 gives for these files."""
    records = [{"prompt": "a", "input": "b", "completion": "c", "label": False}, WITH_TOOLS]
    records += [{"messages": chat, "system": "Other."} for chat in CHATS] * 8
    write(records)
    Path("a.tsv").write_text('text\tid\n"Open\t1\nit is 5"\t2\ntext\tid\n')
    Path("a.txt").write_text(json.dumps(records))
    model = with_template(template_of("<|{{ m.role }}|>{{ m.content }} tool_calls", ""), [])
    flags = [f"--model={model}", "--seq-len=99", "--eval-sequences=1", "--data"]
    found = [loaded(*flags, name, version=2) for name in ("chat.jsonl", "a.tsv", "a.txt")]
    assert [data.fingerprint for data in found] == [[148787621, 38], [925706709, 1], [64011231, 98]]
    assert {data.version for data in found} == {2}


SKIPS_THE_SYSTEM_MESSAGE = "{% for m in messages[1:] %}{{ m.content }}{% endfor %}"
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
        ("smollm2", [says("user", "a"), says("assistant", "", tool_calls=[CALL])], "the tool call"),
        ("smollm2", [says("user", "a"), says("assistant", "", function_call=ADD)], "the tool call"),
        ("smollm2", [says("user", "a"), says("assistant", "", tool_calls=[{}])], "needs a 'name'"),
        ("smollm2", [says("user", "a"), says("assistant", "b", thinking="c")], "the reasoning"),
        ("deepseek_r1_distill", exchange(("a", "<think>b</think>b")), "the reasoning"),
        (SKIPS_THE_SYSTEM_MESSAGE, CHATS[1], "leaves out the system message"),
        ("smollm2", [says("user", "a"), says("assistant", "b", weight=0.5)], "give 0 or 1"),
        ("smollm2", exchange(("a", "b")) * 1001, "the limit is 2,000"),
        ("smolvlm", CHATS[0], "leaves out the user message"),
        ("{{ messages[0].content }}", CHATS[0], "leaves out the answer's text"),
        ("smollm2", [says("user", "a")], "has no answer to train on"),
        ("smollm2", [*CHATS[0], says("Assistant", "a")], "message 3 of 'messages' has the role"),
        ("smollm2", [{"speaker": "human", "value": "a"}], "has no 'role'"),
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
