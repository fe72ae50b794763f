"""How `train` reads files, tokenizes text, and draws batches."""

import bz2
import gzip
import io
import json
import lzma
import os
import threading
import tracemalloc
from contextlib import redirect_stdout
from itertools import islice
from pathlib import Path
from unittest import mock

import datasets
import huggingface_hub
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import transformers
from tokenizers import Tokenizer, normalizers, pre_tokenizers, processors, trainers
from tokenizers.models import BPE

from sharded_optim.cli import models
from sharded_optim.cli.data import cache, corpus, sources, tokenizing
from sharded_optim.cli.data.examples import Document, Reading, reference_manual
from sharded_optim.cli.data.sequences import Sequences, batches
from sharded_optim.cli.errors import UsageError
from sharded_optim.cli.flags import build_parser
from sharded_optim.cli.main import main

END = "<|end|>"
# Each is one that some reader would turn into a date, a null, a number or several records.
TEXTS = ["2024-01-01", "NA", "007", 'Café, "x"; y\tz', "def f():\n\n\n    pass\n", " a\u2028b "]
RECORDS = [{"id": number, "text": text} for number, text in enumerate(TEXTS)]
JSON_LINES = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)


def table(separator, header=("id", "text")):
    cells = [(str(n), '"' + text.replace('"', '""') + '"') for n, text in enumerate(TEXTS)]
    return "".join(separator.join(row) + "\n" for row in (header, *cells))


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(huggingface_hub.constants, "HF_ASSETS_CACHE", str(tmp_path / "cache"))


def shown(*flags, count=99):
    with redirect_stdout(io.StringIO()) as out:
        assert main(["train", f"--show-data={count}", *map(str, flags)]) == 0
    return [json.loads(line) for line in out.getvalue().split("\n")[:-1]]


def texts_in(*flags):
    examples = shown("--data", *flags)
    assert all(example["trained"] == example["text"] for example in examples)
    return [example["text"].removesuffix(END) for example in examples]


def refusal(capsys, *flags):
    assert main(["train", *map(str, flags)]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    return line


def loaded(*flags, longest=None, version=corpus.VERSION):
    flags = build_parser().parse_args(["train", *flags])
    return corpus.load(flags, models.load_tokenizer(flags.model), longest, version)


FILES = {
    "a.jsonl": JSON_LINES,
    "records [1]::*.txt": "\n" + JSON_LINES.replace("}\n", "}\n \n\ufeff"),
    "strings.JL": "".join(json.dumps(text) + "\n" for text in [*TEXTS, None, " "]),
    "nulls.ndjson": JSON_LINES + '{"text": null}\n{"id": "x", "text": ""}',
    "array.json": json.dumps(RECORDS, indent=2),
    "strings.json": json.dumps(TEXTS),
    "a.csv": table(","),
    "excel.csv": "sep=;\n" + table(";", ("ID", "Text ")) + "\n;\n",
    "spaced.csv": table(", "),
    "a.tsv": table("\t"),
    "array.txt": json.dumps(RECORDS, indent=2),
    "commas.txt": table(","),
    "joined.csv": table(",").replace("\n3,", "\n\ufeffID,Text\n3,"),
    "unicode-text.txt": table("\t"),
    "a.csv.gz": table(","),
    "a.jsonl.GZ": JSON_LINES,
}


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize(
    ("encoding", "newline"),
    [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r"), ("utf-32", "\n")],
)
def test_each_kind_of_file_gives_its_texts_as_written(name, encoding, newline):
    raw = FILES[name].replace("\n", newline).encode(encoding)
    Path(name).write_bytes(gzip.compress(raw) if name.lower().endswith(".gz") else raw)
    assert texts_in(name) == TEXTS


def test_several_files_and_a_pipe_are_read_in_order():
    book = "\nOne, text.\n\n \nTwo.\n"
    pq.write_table(pa.Table.from_pylist(RECORDS), "a.parquet")
    Path("one-column.csv").write_text('text\nYes, and; no\n"a ""b"""\n')
    os.mkfifo("pipe")
    threading.Thread(target=Path("pipe").write_text, args=[book], daemon=True).start()
    expected = [*TEXTS, book, "Yes, and; no", 'a "b"']
    assert texts_in("a.parquet", "pipe", "one-column.csv") == expected


@pytest.mark.parametrize(("suffix", "library"), [(".gz", gzip), (".bz2", bz2), (".xz", lzma)])
def test_each_compression_gives_what_the_plain_file_would(suffix, library):
    pq.write_table(pa.Table.from_pylist(RECORDS), "a.parquet")
    Path("a.jsonl").write_text(JSON_LINES, encoding="utf-16")
    for name in ("a.parquet", "a.jsonl"):
        Path(name + suffix).write_bytes(library.compress(Path(name).read_bytes()))
        assert texts_in(name + suffix) == TEXTS


def test_a_folder_is_a_data_set_with_splits(capsys):
    Path("text").mkdir()
    Path("text/train.txt").write_text("To train.\n\nOn.")
    Path("text/test.txt").write_text("To be scored.")
    assert texts_in("text") == ["To train.\n\nOn."] and texts_in("text:test") == ["To be scored."]
    (row,) = loaded("--data=text", "--eval-data=text").held_out
    assert models.load_tokenizer("tiny").decode(row) == "To be scored." + END
    assert loaded("--data=text").description.endswith("from 1 file(s)")
    assert "no split dev (it has train, test)" in refusal(capsys, "--data=text:dev")


def test_a_name_is_loaded_from_the_hub(monkeypatch, capsys):
    parts = {"train": RECORDS, "extra": RECORDS[:1]}
    made = {split: datasets.Dataset.from_list(rows) for split, rows in parts.items()}
    datasets.DatasetDict(made).save_to_disk("saved")
    load, asked = datasets.load_dataset, []

    def from_the_hub(name, *subset, **options):
        if "/" not in name:
            return load(name, *subset, **options)
        asked.append((name, *subset))
        return datasets.load_from_disk("saved")

    monkeypatch.setattr(datasets, "load_dataset", from_the_hub)
    assert texts_in("someone/notes-v1.5") == texts_in("saved") == TEXTS
    assert texts_in("someone/notes:en:extra") == TEXTS[:1]
    assert asked == [("someone/notes-v1.5", None), ("someone/notes", "en")]
    capsys.readouterr()
    assert "no split validation or test" in refusal(capsys, "--eval-data=someone/notes")
    for missing in ("saved/notes", "someone/notes.jsonl"):
        assert f"data file {missing}: No such file" in refusal(capsys, "--data", missing)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jl", b'{"content": "a"}', "line 1 has no string under 'text', no 'messages'"),
        ("a.jsonl", b'{"text": "a"}\n\n{"text": 5}', "line 3 has no string under 'text', but 5"),
        ("a.jsonl", b'{"text": \n{"text": "a"}', "line 1 is not JSON"),
        ("a.jsonl", b'"a"\n"\\ud83d"', "line 2 holds half of a surrogate pair"),
        ("a.json", b'[\n{"text":\n"a"},\n\n{"b": 1}]', "line 5 (record 2) has no string"),
        ("a.json", b'[\n"a",\n"b"\n"c"]', "line 4 is not JSON"),
        ("a.csv", b'id,text\n1,"a\nb"\n2,Hello, world\n', "line 4 has 3 cell(s), and the header 2"),
        ("a.csv", b"id,text,label\n1,Hello\nworld,pos\n", "line 2 has 2 cell(s)"),
        ("a.csv", b'id,text\n1,a\n2,"open\n3,b\n', "line 3 has a stray or open quote"),
        ("a.tsv", b'id\ttext\n1\t"Hi" she said\n', "line 2 has a stray or open quote"),
        ("a.tsv", b'text\tid\n"Open\t1\nb\t2\nit is 5"\t3\n', "line 2 has a stray or open quote"),
        ("a.csv", b"id,text\n1,a\ntext,id\nb,2\n", "line 3 is a header in another order"),
        ("a.txt", b"My data\nprompt\tcompletion\nQ\tA\n", "remove any rows above the header"),
        ("a.txt", b'{"question": "a", "answer": "b"}', "line 1 has no string under 'text'"),
        ("a.txt", b"a\n\0", "line 2 holds a NUL"),
        ("a.txt", b"a\rb\r\xe9t", "line 3 is not utf-8"),
        ("a.csv", b"\nid,body\n1,a\n", "line 2 names no column 'text' (it is 'id,body')"),
        ("a.csv", b"text,text\na,b\n", "line 1 has two columns 'text'"),
        ("a.csv", b"id,text\n", "is empty"),
        ("a.txt", b"fine\n" * 2000 + b"caf\xe9", "line 2001 is not utf-8"),
        ("a.txt.gz", gzip.compress(b"some text\n" * 99)[:-9], "Compressed file ended"),
        ("a.parquet", b"not Parquet", "cannot read the data file"),
        ("a.jsonl", b'"a"\n{"prompt": "b", "completion": "c"}', "line 2 is text, and the other"),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else None,
)
def test_a_bad_record_is_named_by_file_and_line(name, content, message, capsys):
    Path("good.txt").write_text("Nothing is wrong here.")
    Path(name).write_bytes(content)
    line = refusal(capsys, "--data", "good.txt", name)
    assert name in line and message in line
    assert not Path("runs").exists() and not list(Path("cache").glob("*/tokens/*/*"))


def test_show_data_loads_no_weights_and_writes_nothing():
    for part in (transformers.LlamaConfig(), models.load_tokenizer("tiny")):
        part.save_pretrained("no-weights")
    examples = shown("--model=no-weights", "--nproc=2", count=3)
    assert len(examples) == 3
    assert reference_manual().startswith("".join(example["text"] for example in examples))
    assert os.listdir() == ["no-weights"]


def test_the_default_text_has_no_repeated_paragraph():
    from pydoc_data.topics import topics

    paragraphs = [p for topic in topics.values() for p in topic.split("\n\n") if len(p) > 300]
    repeated = next(p for p in paragraphs if paragraphs.count(p) > 1)
    assert reference_manual().count(repeated.strip("\n")) == 1


def trained_tokenizer(kind, text):
    core = Tokenizer(BPE())
    if kind == "as GPT-2's":
        core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    else:  # It marks the start of each text, adds BOS, and merges across words and lines.
        core.normalizer = normalizers.Prepend("▁")
        core.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    trainer = trainers.BpeTrainer(vocab_size=600, special_tokens=["<s>", "</s>"])
    core.train_from_iterator([text[at : at + 200] for at in range(0, len(text), 200)], trainer)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token="</s>"
    )


@pytest.mark.parametrize("kind", ["as GPT-2's", "as Llama's"])
def test_pieces_have_the_tokens_of_the_whole_text_and_bos_where_the_tokenizer_adds_it(kind):
    prose = reference_manual()[:40_000].replace(".\n", ".\n\n")
    texts = [prose, "".join(prose.split()), "a</s> " * 4000, "Short."]
    tokenizer = trained_tokenizer(kind, prose)
    documents = [Document("", text.splitlines(keepends=True)) for text in texts]
    rows = list(tokenizing.tokenized(documents, tokenizer, Reading())[1])
    expected = [token for text in texts for token in (*tokenizer(text)["input_ids"], 1)]
    assert len(rows) > 12 and np.concatenate(rows).tolist() == expected
    assert expected.count(0) == (4 if kind == "as Llama's" else 0)
    (row,) = tokenizing.tokenized([Document("", ["<s>Short."])], tokenizer, Reading())[1]
    assert row.tolist().count(0) == 1


def test_data_is_tokenized_once_until_it_or_the_tokenizer_changes():
    def first_row(*flags):
        return loaded("--data=a.jsonl", "--seq-len=4", *flags).train.row(0).tolist()

    tokenizer = models.load_tokenizer("tiny")
    Path("a.jsonl").write_text('{"text": "aaaa aaaa and more", "other": "cccc cccc"}')
    assert first_row() == tokenizer("aaaa")["input_ids"]
    with mock.patch.object(cache, "tokenized", side_effect=AssertionError):
        assert isinstance(loaded("--data=a.jsonl", "--seq-len=3").train.tokens, np.memmap)
    assert first_row("--text-field=other") == tokenizer("cccc")["input_ids"]
    before = os.stat("a.jsonl")
    Path("a.jsonl").write_text(Path("a.jsonl").read_text().replace("aaaa", "bbbb"))
    os.utime("a.jsonl", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert first_row() == tokenizer("bbbb")["input_ids"]
    tokenizer.add_tokens("bbbb")
    tokenizer.save_pretrained("model")
    assert first_row("--model=model")[0] == 257


@pytest.mark.parametrize("part", ["values", "spans", "facts.json", "digests"])
def test_a_damaged_cache_is_rebuilt(part):
    def contents():
        data = loaded("--data=a.csv")
        return [row.tolist() for row in (*data.train, *data.held_out)], data.fingerprint

    Path("a.csv").write_text("prompt,completion\na,b\ncc,dd\n")
    expected = contents()
    (path,) = Path("cache").rglob(part)
    whole = path.read_bytes()
    changed = whole.replace(b": 2,", b": 1,") if "json" in part else b"\x01" + whole[1:]
    for damaged in (changed, whole[:-1], bytes(len(whole)), b"\xff"):
        path.write_bytes(damaged)
        assert damaged != whole and contents() == expected and path.read_bytes() == whole


def test_a_cache_that_cannot_be_made_is_done_without():
    Path("cache").touch()
    Path("a.txt").write_text("Eleven tokens")
    assert loaded("--data=a.txt").description == "1 sequences of 7 tokens"


def test_a_text_file_is_not_held_whole():
    Path("a.txt").write_text(("x" * 999 + "\n") * 20_000)
    with sources.found(["a.txt"], ()) as (file,):
        next(sources.lines_of(file))  # So that imports do not count.
        tracemalloc.start()
        size = sum(map(len, sources.lines_of(file)))
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert size == 20_000_000 and peak < size / 3


@pytest.mark.parametrize(("size", "used"), [(3, 0), (3, 7), (2, 16), (40, 5)])
def test_batches_follow_one_permutation_after_another(size, used):
    generator = torch.Generator().manual_seed(5)
    order = torch.cat([torch.randperm(7, generator=generator) for _ in range(30)]).tolist()
    drawn = batches(Sequences.packed(np.arange(7, dtype=np.int32), 1), size, 5, used)
    found = [[int(row[0]) for row in batch] for batch in islice(drawn, 4)]
    assert found == [order[used + size * n :][:size] for n in range(4)]


def test_conversations_are_cut_only_at_a_length_that_is_named():
    pairs = ({"prompt": "a", "completion": "b" * length} for length in (1, 1500, 1))
    Path("long.jsonl").write_text("\n".join(map(json.dumps, pairs)))
    whole = loaded("--data=long.jsonl")
    assert [len(row) for row in whole.train] == [21, 1520] and not whole.warnings
    with pytest.raises(UsageError, match=r"long.jsonl, line 2 is over.*give --seq-len 1200 to cut"):
        loaded("--data=long.jsonl", longest=1200)
    cut = loaded("--data=long.jsonl", "--seq-len=1200", longest=1200)
    assert [len(row) for row in cut.train] == [21, 1200] and "model's limit" in cut.warnings[0]


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("", range(19, 640, 20)),
        ("--eval-sequences=2", [319, 639]),
        ("--eval-sequences=100", range(9, 640, 10)),
        ("--held-out=0.25", range(3, 640, 4)),
        ("--held-out=0.25 --eval-sequences=1", [639]),
    ],
)
def test_only_what_is_scored_is_held_out(flags, expected):
    Path("a.csv").write_text("prompt,completion\n" + "".join(f"a,{n:03}\n" for n in range(640)))
    Path("a.txt").write_text("".join(f" {n:03} " for n in range(640)))
    decode = models.load_tokenizer("tiny").decode
    for name, held in (("a.csv", expected), ("a.txt", range(640)[-len(expected) :])):
        length = ["--seq-len=5"] if name == "a.txt" else []
        data = loaded(f"--data={name}", *length, *flags.split())
        assert [int(decode(row[-4:-1])) for row in data.held_out] == list(held)
        assert [int(decode(row[-4:-1])) for row in data.train] == sorted({*range(640)} - {*held})


@pytest.mark.parametrize(
    ("name", "content", "warning"),
    [
        ("a.csv", 'id,text\n1,"Open\n2,b\n3,it is 5"\n', "1 row(s) that a stray quote"),
        ("a.csv", "text\na\ntext\nb\n", "1 repeated header(s)"),
        ("a.csv", "id,prompt,completion,hint\n1,a,b,c\n", "1 record(s) whose 'hint' is not read"),
        ("a.jsonl", '{"text": "a", "url": "b", "messages": []}', "whose 'messages' is not read"),
    ],
)
def test_what_is_passed_over_is_reported(name, content, warning, capsys):
    Path(name).write_text(content)
    shown("--data", name)
    (line,) = capsys.readouterr().err.splitlines()
    assert warning in line


@pytest.mark.parametrize(
    "command",
    [
        *("train --epochs 1e308", "train --lora-rank 100000000", "train --timeout 1e308"),
        *("train --batch-size 20000", "train --batch-size 1000000000", "train --nproc 100000"),
        "plan --model tiny --gpu-memory 24 --gpus 1000000",
        "plan --model tiny --gpu-memory 24 --gpus 1 --batch-size 1000000000000",
        "plan --model tiny --gpu-memory 24 --gpus 1 --activations 1e308",
    ],
)
def test_a_size_past_its_limit_is_refused_before_anything_is_loaded(command, capsys):
    with mock.patch.object(models, "_loading", side_effect=AssertionError):
        assert main(command.split()) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert command.split()[-2] in line and "limit of" in line
