import contextlib
import json
import math

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from meshplan.errors import InputError
from meshplan.readers.documents import parse_document, read_document

DATA = {"name": "café", "size": {"layers": 12, "share": 0.5, "tied": True}, "list": [1, 2]}
TEXTS = {
    "json": json.dumps(DATA, indent=2, ensure_ascii=False),
    "yaml": "# a note\nname: café\nsize:\n  layers: 12\n  share: 0.5\n  tied: true\nlist: [1, 2]\n",
    "toml": '# a note\nname = "café"\nlist = [1, 2]\n[size]\nlayers = 12\nshare = 0.5\ntied = true\n',
}


@pytest.mark.parametrize("kind", TEXTS)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32", "cp1252"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_any_encoding_reads_the_same_by_suffix_or_by_content(tmp_path, kind, encoding, newline):
    for name in (f"a.{kind}", "a.txt"):
        (tmp_path / name).write_bytes(TEXTS[kind].replace("\n", newline).encode(encoding))
        assert read_document(tmp_path / name) == DATA


def test_toml_that_starts_with_a_table_is_not_taken_for_json():
    assert parse_document("[model]\nlayers = 2\n", "-") == {"model": {"layers": 2}}


def test_json_takes_what_python_writes_for_infinity():
    data = parse_document('{"limit": [0.0, Infinity], "loss": NaN}', "config.json")
    assert data["limit"] == [0, math.inf]
    assert math.isnan(data["loss"])


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("010", "010"),
        ("1:30", "1:30"),
        ("0x10", "0x10"),
        ("no", "no"),
        ("2024-01-02", "2024-01-02"),
        ("1e9", 1e9),
        ("-3", -3),
        ("'12'", "12"),
        ("!!str 12", "12"),
        ("False", False),
        ("~", None),
    ],
)
def test_yaml_never_turns_text_into_another_number(text, value):
    found = parse_document(f"key: {text}", "a.yaml")["key"]
    assert (found, type(found)) == (value, type(value))


def test_yaml_merges_let_own_keys_win():
    text = "a: &a {x: 1, y: 2}\nb: &b {y: 3, z: 4}\nc: {x: 5, <<: [*a, *b]}"
    assert parse_document(text, "a.yaml")["c"] == {"x": 5, "y": 2, "z": 4}


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{i + 1}: &a{i + 1} [{f'*a{i}, ' * 9}]\n" for i in range(20))
MERGE_BOMB = "a0: &a0 {x: 1}\n" + "".join(f"a{i + 1}: &a{i + 1} {{<<: [*a{i}, *a{i}]}}\n" for i in range(40))
ALIAS_CHAIN = "a0: &a0 [x]\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}]\n" for i in range(100))
REFUSALS = [
    ("a.json", '{"a": 1,\n"a": 2}', "'a' is given twice"),
    ("a.yaml", "a: 1\nb: 2\na: 3", "line 3: the key 'a' is given twice"),
    ("a.toml", "a = 1\na = 2", "line 2.*Give each key once"),
    ("a.json", '{\n"a": 1,\n}', "Remove the comma"),
    ("a.json", '{\n// note\n"a": 1}', "line 2.*Remove the comment"),
    ("a.json", "{'a': 1}", "straight double quotes"),
    ("a.json", '{"a": True}', "lower case"),
    ("a.json", '{"a": [1, 2', "ends too early"),
    ("a.json", '{"a": "\\ud800"}', "half of a character"),
    ("a.json", "9" * 5000, "thousands of digits"),
    ("a.yaml", "a:\n\tb: 1", "line 2.*not tabs"),
    ("a.yaml", "a: \x01", "does not allow"),
    ("a.yaml", "a: !!python/name:len x", "not plain data"),
    ("a.yaml", "a: &a [*a]", "no finished anchor"),
    ("a.yaml", "a: 1\n---\nb: 2", "second document at line 3"),
    ("a.yaml", "```yaml\na: 1\n```", "Markdown fence"),
    ("a.yaml", "a:\xa01\nb: 2", "non-breaking spaces"),
    ("a.yaml", "# nothing\n", "is empty"),
    ("a.toml", "a = 70B", "in quotes"),
    ("a.yaml", BOMB, "aliases repeat over 1,000,000"),
    ("a.yaml", MERGE_BOMB, "aliases repeat over"),
    ("a.yaml", ALIAS_CHAIN, "64 levels"),
    ("a.yaml", "[" * 100_000, "64 levels"),
    ("a.json", "[" * 100_000, "64 levels"),
    ("a.json", "[" * 65 + "]" * 65, "64 levels"),
    ("a.toml", "a = " + "[" * 100_000, "64 levels"),
    ("a.toml", "a." * 50_000 + "a = 1", "256 dots"),
    ("a.json", "[" + "[]," * 600_000 + "0]", "1,000,000 values"),
    ("a.yaml", "- a\n" * 600_000, "1,000,000 values"),
    ("a.toml", "a = 1\n" * 50_000, "limit of 0.25 MiB"),
]


@pytest.mark.parametrize(("name", "text", "message"), REFUSALS, ids=[case[2] for case in REFUSALS])
def test_refusals_name_the_file_and_the_cause(name, text, message):
    with pytest.raises(InputError, match=message) as caught:
        parse_document(text, name)
    assert str(caught.value).startswith(name)


def test_unreadable_paths(tmp_path):
    (tmp_path / "image.json").write_bytes(b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR")
    for name, message in (("none", "does not exist"), ("", "Cannot read"), ("image.json", "not a text file")):
        with pytest.raises(InputError, match=message):
            read_document(tmp_path / name)


WORDS = st.text("abcxyz _-:#", max_size=6)
TREES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | WORDS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(WORDS, inner, max_size=3),
    max_leaves=10,
)


@given(TREES)
def test_what_other_libraries_write_reads_back(tree):
    data = {"first": tree, "again": tree}
    assert parse_document(yaml.safe_dump(data), "a.yaml") == data
    assert parse_document(json.dumps(data), "a.json") == data


PIECES = [
    *"{}[]:,\n\t \"'#=.-?|>%\\",
    "a",
    "1",
    "&a ",
    "*a",
    "<<",
    "!",
    "!!int ",
    "---\n",
    ": ",
    "\x85",
    "\\u",
]


@settings(max_examples=400)
@given(st.lists(st.sampled_from(PIECES), max_size=14), st.sampled_from(["a.json", "a.yaml", "a.toml", "a"]))
def test_fuzzed_text_is_plain_data_or_refused(pieces, name):
    with contextlib.suppress(InputError):
        data = parse_document("".join(pieces), name)
        assert json.loads(json.dumps(data)) == data
