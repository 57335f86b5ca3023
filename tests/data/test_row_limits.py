"""Rows at and past the limits on size and nesting, in every kind of file."""

import json
import random

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from transformers import AutoTokenizer

from megarlhf import UserError
from megarlhf.data import json_files, json_text, limits, long_texts, prompt_encoder
from megarlhf.data.chat import encode_for_scoring
from megarlhf.data.files import read_rows
from megarlhf.data.limits import MAX_DEPTH, MAX_ROW_BYTES, MAX_TEXT_CHARACTERS, MAX_VALUES
from tests.support import cases
from tests.support.data import read_examples
from tests.support.models import SMOLLM, write_rows
from tests.support.processes import python

GOOD = {"prompt": "w10", "chosen": "w11", "rejected": "w12"}
RANKED = {"prompt": "w10", "responses": ["w11", "w12"]}
USER = {"role": "user", "content": "w10"}
HALF = "\ud83d"  # of a surrogate pair


def nested(depth):
    return "[" * depth + "]" * depth


def with_json(text):
    """Return a good row as JSON, with one more column that holds this JSON text."""
    return json.dumps(GOOD)[:-1] + ', "extra_info": ' + text + "}"


def write_between_good_rows(path, text):
    rows = [json.dumps(GOOD), text, json.dumps(GOOD)]
    path.write_text("\n".join(rows) if path.suffix == ".jsonl" else "[\n" + ",\n".join(rows) + "\n]")
    return path


def assert_row_2_is_refused_or_skipped(file, tokenizer, message, caplog, task="offline_ppo", **settings):
    with pytest.raises(UserError, match=f"{file.name}, row 2: .*{message}") as refusal:
        read_examples(file, tokenizer, task, **settings)
    assert len(str(refusal.value).encode()) < 2000
    kept = read_examples(file, tokenizer, task, skip_bad_rows=True, **settings)
    assert [example.prompt.origin[-5:] for example in kept] == ["row 1", "row 3"]
    assert "1 of 3 rows in data.train_files cannot be read" in caplog.text


PAST_LIMITS = {
    "deep": (lambda: with_json(nested(MAX_DEPTH)), "deeper than the limit of 128"),
    "deeper than the stack": (lambda: with_json('{"a":' * 10**5 + "1" + "}" * 10**5), "deeper than"),
    "digits": (lambda: with_json("9" * 5000), "more digits than the limit of 4,300"),
    "values": (lambda: with_json("[" + "0," * MAX_VALUES + "0]"), "more values than the limit of 10,000,000"),
    "columns": (lambda: GOOD | dict.fromkeys(map(str, range(10_000)), 0), "10,003 columns are more"),
    "prompt": (lambda: GOOD | {"prompt": "w" * (MAX_TEXT_CHARACTERS + 1)}, "'prompt' has 16,000,001 characters"),
    "messages": (lambda: GOOD | {"prompt": [USER] * 10_001}, "10,001 messages in column 'prompt' are more"),
    "history": (lambda: GOOD | {"prompt": None, "instruction": "w9", "history": [["a", "b"]] * 5001}, "messages in"),
    "responses": (lambda: RANKED | {"responses": ["w9"] * 9999, "scores": [0] * 9999}, "9,999 responses are more"),
    "pairs": (lambda: RANKED | {"wins": [[0, 1]] * 100_001}, "100,001 pairs in column 'wins' are more"),
    "long source": (lambda: GOOD | {"data_source": "a" * 1001}, "'data_source' has 1,001 characters"),
    "half in source": (lambda: GOOD | {"data_source": HALF}, "'data_source' holds half of a surrogate pair"),
    "half in input": (lambda: GOOD | {"prompt": None, "instruction": "w9", "input": HALF}, "'input' holds half"),
    "half beside ids": (lambda: GOOD | {"chosen": HALF, "response_ids": [[9], [8]]}, "'chosen' holds half"),
    "half in a key": (lambda: {HALF: 1, "k" * 10**5: 2}, r"has values for: '\\ud83d', kkk"),
    "long role": (lambda: GOOD | {"prompt": [USER | {"role": "r" * 10**5}]}, "has the role 'rrr"),
    "history of a number": (lambda: GOOD | {"prompt": None, "instruction": "w9", "history": 7}, "must be a list"),
    "huge rank": (lambda: RANKED | {"ranks": [0, 10**400]}, "must hold a finite number"),
    "huge log-prob": (lambda: GOOD | {"logprobs": [[-1e300], [-1]]}, "not finite in fp32"),
}


@pytest.mark.parametrize(
    ("case", "suffix"),
    [*((case, "jsonl") for case in PAST_LIMITS), *((case, "json") for case in list(PAST_LIMITS)[:3])],
)
def test_a_json_row_past_a_limit_is_named_or_skipped_and_counted(tmp_path, tokenizer, caplog, case, suffix):
    make, message = PAST_LIMITS[case]
    row = make()
    file = write_between_good_rows(tmp_path / f"a.{suffix}", row if isinstance(row, str) else json.dumps(row))
    task = "ppo" if "source" in case else "offline_ppo"  # only a reward needs the source
    assert_row_2_is_refused_or_skipped(file, tokenizer, message, caplog, task)


@pytest.mark.parametrize("suffix", ["jsonl", "json"])
def test_the_size_limit_is_exact_and_the_rest_of_a_longer_row_is_passed_over(
    tmp_path, tokenizer, caplog, monkeypatch, suffix
):
    monkeypatch.setattr(json_files, "CHUNK_BYTES", 2**10)
    for module in (json_files, json_text, limits):
        monkeypatch.setattr(module, "MAX_VALUES" if module is json_text else "MAX_ROW_BYTES", 2**20)

    def write(size):  # in an array, the line break before a row counts
        filling = "a" * (size - len(with_json('""')) - (suffix == "json"))
        return write_between_good_rows(tmp_path / f"a.{suffix}", with_json(f'"{filling}"'))

    assert len(read_examples(write(2**20), tokenizer, "dpo")) == 3
    for size in (2**20 + 1, 2**21):
        assert_row_2_is_refused_or_skipped(write(size), tokenizer, "larger than the limit of 1 MiB", caplog)


def test_an_overlong_prompt_is_not_tokenised_again_for_each_response(tmp_path, zoo, caplog):
    tokenizer, lengths = AutoTokenizer.from_pretrained(zoo / "llama"), []
    encode = tokenizer.encode
    tokenizer.encode = lambda text, **options: lengths.append(len(text)) or encode(text, **options)
    row = {"prompt": "w10 " * 5000, "responses": ["w11"] * 128, "ranks": list(range(128))}
    assert len(read_examples(write_rows(tmp_path / "a.jsonl", [GOOD, row]), tokenizer, "dpo")) == 1
    assert "row 2 (5006 tokens)" in caplog.text and sum(lengths) < 2 * len(row["prompt"])


@pytest.mark.parametrize("prompt", ["w10", [USER]])
def test_a_reward_model_reads_the_end_of_a_long_text(tokenizer, prompt):
    text = " ".join(f"w{7 + number % 43}" for number in range(20_000))
    whole, _ = encode_for_scoring(tokenizer, prompt, text)
    ids, cut = encode_for_scoring(tokenizer, prompt, text, limit=3000)
    assert cut and len(ids) == 3000 and ids[1:] == whole[-2999:]


def test_a_surrogate_in_any_field_that_the_template_writes_is_refused(tmp_path, zoo):
    tokenizer = AutoTokenizer.from_pretrained(zoo / "llama")
    tokenizer.chat_template = "{% for m in messages %}{{ m.name }} {{ m.content }}{% endfor %}"
    with pytest.raises(UserError, match="row 1: the rendered conversation holds half of a surrogate pair"):
        read_examples(write_rows(tmp_path / "a.jsonl", [{"prompt": [USER | {"name": HALF}]}]), tokenizer, "ppo")


def random_value(draw, depth):
    if depth == 0 or draw.random() < 0.3:
        return draw.choice([1.5, None, "".join(draw.choices('\\"[]{},: \né😀', k=draw.randint(0, 9)))])
    values = [random_value(draw, depth - 1) for _ in range(draw.randint(0, 3))]
    return values if draw.random() < 0.5 else {str(random_value(draw, 0)): value for value in values}


def test_an_array_is_split_as_pythons_parser_reads_it(tmp_path, monkeypatch):
    """With chunks of a few bytes, which end within strings and escapes, and with a character lost or added."""
    draw, file, refused = random.Random(0), tmp_path / "a.json", 0
    for _ in range(150):
        monkeypatch.setattr(json_files, "CHUNK_BYTES", draw.randint(1, 40))
        rows = [{"value": random_value(draw, 3)} for _ in range(draw.randint(1, 3))]
        text = json.dumps(rows, indent=draw.choice([None, 1]), ensure_ascii=draw.random() < 0.5)
        if draw.random() < 0.5:
            place = draw.randrange(1, len(text))
            text = text[:place] + draw.choice(["", *',"[]{}\\']) + text[place + draw.randint(0, 1) :]
        file.write_text(text, encoding="utf-8")
        try:
            expected = json.loads(text)
        except json.JSONDecodeError as error:
            refused += 1
            with pytest.raises(UserError, match=rf"a\.json: not valid JSON \(.*, line {error.lineno}, column"):
                read_rows(str(file), "key")
        else:
            assert [row.columns for row in read_rows(str(file), "key")] == expected
    assert 30 < refused < 100


def write_parquet(path, column, **options):
    """Write good rows with one more column."""
    table = pa.Table.from_pylist([GOOD] * len(column)).append_column("extra_info", column)
    pq.write_table(table, path, **{"compression": "zstd"} | options)
    return path


def lists_of_zeros(*lengths):
    offsets = [sum(lengths[:end]) for end in range(len(lengths) + 1)]
    return pa.ListArray.from_arrays(offsets, pa.repeat(pa.scalar(0, pa.int8()), offsets[-1]))


def one_entry_repeated(times):
    """Return three lists of texts, of which the second repeats one of 1 MiB."""
    texts = pa.DictionaryArray.from_arrays([0, *[1] * times, 0], ["a", "b" * 2**20])
    return pa.ListArray.from_arrays([0, 1, times + 1, times + 2], texts)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: lists_of_zeros(1, MAX_VALUES, 1), "more values than the limit"),
        (lambda: one_entry_repeated(20_000), "larger than the limit of 128 MiB"),
        (lambda: pa.array([b"a", b"\xed\xa0\xbd", b"a"]).view(pa.string()), "text that is not UTF-8"),
        (lambda: pa.array([0, 2**62, 0], pa.timestamp("ms")), "a value that Python cannot represent"),
    ],
    ids=["values", "20 GiB by a dictionary", "half a surrogate pair", "a date past 9999"],
)
def test_a_parquet_row_past_a_limit_is_named_or_skipped_and_counted(tmp_path, tokenizer, caplog, make, message):
    file = write_parquet(tmp_path / "a.parquet", make(), store_schema=False)
    assert_row_2_is_refused_or_skipped(file, tokenizer, message, caplog)


@pytest.mark.slow
def test_a_row_group_with_far_too_many_values_is_not_unpacked(tmp_path, tokenizer, caplog):
    file = write_parquet(tmp_path / "a.parquet", lists_of_zeros(1, 5 * MAX_VALUES, 1), row_group_size=1)
    assert_row_2_is_refused_or_skipped(file, tokenizer, "50,000,000 values in rows 2 to 2, which", caplog)


def test_a_deep_parquet_schema_is_refused(tmp_path, tokenizer):
    column = pa.array([1])
    for _ in range(MAX_DEPTH):
        column = pa.StructArray.from_arrays([column], ["a"])
    with pytest.raises(UserError, match=r"a\.parquet, row 1: it nests"):
        read_examples(write_parquet(tmp_path / "a.parquet", column, store_schema=False), tokenizer, "dpo")


@pytest.mark.parametrize(
    ("kind", "value"),
    [
        (pa.map_(pa.string(), pa.list_(pa.int8())), {"a": [1]}),
        (pa.list_(pa.string(), 2), ["a", None]),
        (pa.struct({"bytes": pa.binary(), "path": pa.null()}), {"bytes": b"a"}),
        (pa.string(), nested(600)),
        (pa.binary(2), b"ab"),
    ],
    ids=["map", "fixed list", "image", "JSON as text", "fixed bytes"],
)
def test_parquet_values_of_other_types_are_read_as_they_are(tmp_path, kind, value):
    file = write_parquet(tmp_path / "a.parquet", pa.array([value, None] * 300, kind), row_group_size=290)
    rows = read_rows(str(file), "key")
    assert [(row.number, row.columns["extra_info"]) for row in rows] == list(enumerate([value, None] * 300, 1))


@pytest.mark.slow
@pytest.mark.parametrize("task", ["dpo", "reward_model"])
@pytest.mark.parametrize("chat", [True, False])
def test_tokenising_only_the_ends_of_long_texts_changes_no_example(tmp_path, monkeypatch, caplog, task, chat):
    draw, tokenizer = random.Random(0), AutoTokenizer.from_pretrained(SMOLLM)
    monkeypatch.setattr(long_texts, "_WINDOW_CHARACTERS", 2000)
    monkeypatch.setattr(prompt_encoder, "_MAX_COUNTED_CHARACTERS", 0)

    def text(words):
        return "".join(draw.choices([" the", "ing", "é", "😀", "\n\n", "  ", "123", "<|im_end|>"], k=words)) + "."

    lengths = [(50, 5000), (5000, 50), (1200, 5000), (1400, 100), (50, 1500)]
    rows = [{"prompt": text(prompt), "chosen": text(response), "rejected": text(9)} for prompt, response in lengths]
    file, examples = write_rows(tmp_path / "a.jsonl", rows), []
    for characters_per_token in (10**9, -10):  # with which every text is tokenised whole, and none
        monkeypatch.setattr(long_texts, "_CHARACTERS_PER_TOKEN", characters_per_token)
        settings = {"max_prompt_length": 2000, "max_response_length": 700, "apply_chat_template": chat}
        examples.append(read_examples(file, tokenizer, task, **settings))
    assert examples[0] == examples[1] and 2 < len(examples[0]) < 5
    assert f"row 2 ({len(rows[1]['prompt']):,} characters)" in caplog.text and "well over 2" in caplog.text


CHECK = """
import json
import math

def score(data_source, solution_str, ground_truth, extra_info):
    assert json.dumps(ground_truth) == "[" * 127 + "]" * 127 and data_source == "a\\0" * 500
    assert extra_info["\\ud83d"] == "\\ud83d\\0" and extra_info["digits"] == 10**4299 and math.isinf(extra_info["inf"])
    return len(extra_info["tests"])
"""


@pytest.mark.slow
def test_a_row_just_within_the_limits_reaches_the_reward_workers_and_the_outputs(tmp_path, zoo):
    extra = {HALF: f"{HALF}\0", "digits": 10**4299, "inf": float("inf"), "tests": nested(2**20)}
    row = {"prompt": "w10 \0", "data_source": "a\0" * 500, "ground_truth": json.loads(nested(MAX_DEPTH - 1))}
    overlong = {"prompt": "w10 " * (MAX_TEXT_CHARACTERS // 4)}
    file = write_rows(tmp_path / "a.jsonl", [row | {"extra_info": extra}, overlong])
    (tmp_path / "check.py").write_text(CHECK)
    settings = (
        f"model.path={zoo / 'llama'} data.train_files={file} data.val_files={file} data.train_batch_size=1 "
        f"data.max_response_length=2 reward.function={tmp_path / 'check.py'}:score reward.workers=1 "
        f"trainer.total_steps=1 trainer.save_rollouts=true trainer.output_dir={tmp_path / 'run'}"
    )
    metrics, rollouts = cases.run(settings.split())
    assert metrics[-1]["val/score/" + row["data_source"]] == 2**21
    assert (rollouts[0][0]["prompt"], rollouts[0][0]["score"]) == (row["prompt"], 2**21)


CAPPED = """
import resource
import sys

import psutil

import megarlhf.engine.base_role
import megarlhf.run.datasets
from megarlhf.cli import main

# The libraries take 1.2 GiB of addresses, which makes 4 in all. With PyTorch's CUDA build, they alone take 3.6.
limit = psutil.Process().memory_info().vms + int(2.75 * 2**30)
resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
main(sys.argv[1:])
"""


@pytest.mark.slow
def test_huge_rows_are_counted_within_4_gib(tmp_path, zoo):
    huge = "w10 " * (MAX_ROW_BYTES // 4)
    files = [
        write_between_good_rows(tmp_path / "line.jsonl", with_json(f'"{huge}"')),
        write_parquet(tmp_path / "cell.parquet", pa.array(["a", huge + "!", "a"])),
        write_between_good_rows(tmp_path / "prompt.jsonl", f'{{"prompt": "{huge[: 50 * 10**6]}"}}'),
        write_between_good_rows(tmp_path / "cut.jsonl", json.dumps(GOOD | {"chosen": huge[:MAX_TEXT_CHARACTERS]})),
    ]
    (tmp_path / "capped.py").write_text(CAPPED)
    settings = f"model.path={zoo / 'llama'}", f"data.train_files=[{','.join(map(str, files))}]"
    status, output = python(tmp_path / "capped.py", "check-data", "task=dpo", *settings)
    assert status == 2 and "12 rows, 9 kept, 3 dropped" in output and "Traceback" not in output, output
    assert all(f"{file}, row 2: it is larger than the limit of 128 MiB" in output for file in files[:2])
    assert f"{files[2]}, row 2: column 'prompt' has 50,000,000 characters" in output
    assert "1 responses in data.train_files are cut" in output
