import csv
import itertools
import re

import pytest

from support.collecting import rows_of, source_of
from support.frontend import CommandError

HARD = ['"Two" is from which play?', '"To be"', "a, b; c", "Dear Ann\nwell, no", "def f():\n\treturn g(a,b)", '"', "x"]


@pytest.fixture
def read(tmp_path):
    def read(name, text, most=None, **layout):
        (tmp_path / name).write_bytes(text.encode())
        return rows_of(tmp_path / name, most, **layout)

    return read


def table(delimiter, prompts):
    """With no delimiter, it has one column."""
    if not delimiter:
        return "".join(f"{line}\n" for line in ["prompt", *prompts])
    return "".join(f"{id}{delimiter}{text}\n" for id, text in [("id", "prompt"), *enumerate(prompts)])


@pytest.mark.parametrize("delimiter", ",;\t")
@pytest.mark.parametrize("columns", [["prompt"], ["id", "prompt"], ["prompt", "id"]], ids="+".join)
@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
@pytest.mark.parametrize("end", ["\n", "\r\n"])
def test_what_a_program_wrote_comes_back(tmp_path, delimiter, columns, quoting, end):
    path = tmp_path / ("q.tsv" if delimiter == "\t" else "q.csv")
    for prompts in HARD, HARD[::-1]:
        rows = [{name: text if name == "prompt" else str(id) for name in columns} for id, text in enumerate(prompts)]
        with path.open("w", newline="") as file:
            writer = csv.DictWriter(file, columns, delimiter=delimiter, quoting=quoting, lineterminator=end)
            writer.writeheader()
            writer.writerows(rows)
        assert rows_of(path) == rows


@pytest.mark.parametrize(
    ("name", "text", "prompts"),
    [
        ("excel.tsv", 'id\tprompt\r\n1\t"a, b"\r\n2\tc\r\n', ["a, b", "c"]),
        ("excel.csv", 'prompt\r\n"a\nb"\r\nc, d\r\n', ["a\nb", "c, d"]),
        ("pandas.csv", 'prompt\n"a\nb"\n"c, d"\n', ["a\nb", "c, d"]),
        ("pandas.tsv", 'id\tprompt\n1\t"a\nb"\n', ["a\nb"]),
        ("data.csv", 'id,prompt\n1,"To JSON:\nname,age\nAnn,3"\n', ["To JSON:\nname,age\nAnn,3"]),
        ("math.csv", 'prompt,answer\n"Now, f(a,b) is 2.\nFind a.",1\n', ["Now, f(a,b) is 2.\nFind a."]),
        ("code.csv", 'prompt,answer\n"""a""",1\n"b,c\nd\ne,f",2\n', ['"a"', "b,c\nd\ne,f"]),
        ("letter.csv", 'prompt,answer\n"Dear Ann,\nhello",1\n"""a""",2\n', ["Dear Ann,\nhello", '"a"']),
        ("said so.csv", '"id","prompt"\n1,"Add:\n2,3"\n', ["Add:\n2,3"]),
        ("all quoted.csv", 'prompt\n"a"\n"b"\n', ["a", "b"]),
        ("inches.csv", 'id,prompt\n1,a 5" nail\n2,"a, b"\n', ['a 5" nail', "a, b"]),
        ("long.csv", f'id,prompt\n1,"{"a" * 200_000}"\n', ["a" * 200_000]),
    ],
    ids=lambda value: value[:14] if isinstance(value, str) else "",
)
def test_quotes_that_enclose_cells(read, name, text, prompts):
    assert [row["prompt"] for row in read(name, text)] == prompts


@pytest.mark.parametrize(("name", "delimiter"), [("q.tsv", "\t"), ("q.tsv", ""), ("q.csv", "")])
def test_quotes_that_were_typed_are_text(read, name, delimiter):
    prompts = ['"To be"', '"Two" is from which play?', '"three', "four, five; six", 'a 7"', '"eight']
    assert [row["prompt"] for row in read(name, table(delimiter, prompts))] == prompts
    assert read(name, table(delimiter, prompts), most=1)[0]["prompt"] == '"To be"'


@pytest.mark.parametrize(("name", "delimiter"), [("q.tsv", "\t"), ("q.tsv", ""), ("q.csv", ","), ("q.csv", "")])
def test_no_mix_of_stray_quotes_swallows_a_row_or_loses_a_character(read, name, delimiter):
    texts = ["plain", '"opens', 'closes"', '"Two" is', 'a "b" c', '"a" or "b"', '"']
    if name == "q.tsv":
        texts += ['"whole"', '"with, comma"']
    for prompts in itertools.product(texts, repeat=3):
        try:
            rows = read(name, table(delimiter, prompts))
        except CommandError as error:
            is_right = re.search(r"line \d+: .*quote", str(error))
        else:
            is_right = tuple(row["prompt"] for row in rows) == prompts
        assert is_right, prompts


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("q.csv", table(",", ["a", '"Two" is']), 'line 3: a quote opens a cell.*: "Two" is'),
        ("q.csv", table(",", ['"a\nb"', '"cut of']), 'line 4: a quote opens a cell.*: "cut of'),
        ("q.csv", table(",", ['"a', *["b, c"] * 50, 'd"']), 'line 2: a quote joins .* to line 53 .*: "a'),
        ("q.csv", 'prompt,answer\n"a,1\nb,2\nc",3\n', 'line 2: a quote joins .*: "a,1'),
        ("q.csv", 'prompt,answer\n"a,1\nb,2"\n', 'line 2: .*quote.*: "a,1'),
        ("q.csv", 'answer,prompt\n4,"a\nParis,b\nblue,c"\n', 'line 2: a quote joins .*: "a'),
        ("q.csv", table(",", ['"""a"""', '"b', "c", 'd"']), 'line 3: a quote joins .*: "b'),
        ("q.csv", table("", ['"a', "b", 'c"']), 'line 2: a quote joins .*: "a'),
        ("q.tsv", table("\t", ['"a, b"']), 'line 2: the quotes around this cell .*: "a, b"'),
        ("q.tsv", table("\t", ['"a ""b"""', '"c"']), 'line 3: the quotes around this cell .*: "c"'),
    ],
    ids=range(10),
)
def test_a_doubtful_quote_is_named_with_its_line(read, name, text, message):
    with pytest.raises(CommandError, match=message):
        read(name, text)


@pytest.mark.parametrize(
    "above", ["sep=;\n", "\ufeffsep=;\r\n", "My prompts\n", "Tea, and more\n\n", '"A; title";\nby Ann;\n;\n']
)
@pytest.mark.parametrize("text", ["id;prompt\n1;a, b\n2;c\n", "prompt\na, b; c\nd\n"])
def test_what_is_above_the_header_changes_no_row(read, above, text):
    assert read("q.csv", above + text) == read("clean.csv", text)


def test_a_header_is_known_by_the_column_that_the_user_names(read):
    assert read("q.csv", "Text\nkind,task\nquestion,tea\n", field="task") == [{"kind": "question", "task": "tea"}]


def test_a_row_is_not_taken_for_the_header(read):
    assert read("q.csv", "kind,task\nquestion,tea\n") == [{"kind": "question", "task": "tea"}]


def test_samples_are_numbered_by_row_and_found_by_line(tmp_path):
    (tmp_path / "q.csv").write_text('Title\nprompt,level\n"a\nb",1\nprompt,level\nc,2,,\n')
    source = source_of(tmp_path / "q.csv")
    assert (len(source), source.sample_id(1), source.where(1)) == (2, "2", f"{tmp_path}/q.csv, line 6")


STRAYS = {
    "plain": {},
    "doubled quotes": {"middle": 'Explain the ""foo"" idiom'},
    "empty strings": {"middle": 'print(""+x) or s=""a'},
    "other IDs": {"start": "x{id}{delimiter}"},
    "spaces": {"start": "{id}{delimiter} "},
    "quoted header": {"header": '"id"{delimiter}"prompt"'},
}


def with_strays(delimiter, count, header="id{delimiter}prompt", start="{id}{delimiter}", middle="Why?"):
    """The quote on line 3 is closed `count` lines later."""
    later = [middle, *["What?"] * (count - 2), 'A pipe of 5"', "Bye"]
    lines = [header, "1{delimiter}Hi", '2{delimiter}"Twas brillig', *(start + text for text in later)]
    return "".join(line.format(id=id, delimiter=delimiter) + "\n" for id, line in enumerate(lines))


@pytest.mark.parametrize(("name", "delimiter"), [("q.tsv", "\t"), ("q.csv", ","), ("q.csv", ";")])
@pytest.mark.parametrize(
    ("count", "how"),
    [
        *itertools.product([2, 990], STRAYS.values()),
        (990, {"start": "{delimiter}"}),
        (990, {"start": "some words{delimiter} "}),
    ],
    ids=str,
)
def test_two_stray_quotes_swallow_no_rows(read, name, delimiter, count, how):
    with pytest.raises(CommandError, match=r'line 3: a quote joins .*: "Twas brillig'):
        read(name, with_strays(delimiter, count, **how))


@pytest.mark.parametrize(
    ("header", "first", "middle"),
    [("prompt", '"Hello, world"', "Why?"), ('"prompt"', "Hi", "Why?"), ("prompt", "Hi", 'The ""foo"" idiom')],
)
def test_two_stray_quotes_swallow_no_rows_of_one_column(read, header, first, middle):
    lines = [header, first, '"Twas brillig', middle, *["What?"] * 20, 'A pipe of 5"', "Bye"]
    with pytest.raises(CommandError, match=r'line 3: a quote joins .*: "Twas brillig'):
        read("q.csv", "\n".join(lines))


LONG_CELLS = [
    "Fix this:\n{\n" + '  "key": 1,\n' * 40 + "}",
    "Go on:\n" + "The rose is red,\n" * 30 + "and so",
    "def f():\n" + "\tif a:\n\t\treturn g(a, b)\n" * 10,
    "Convert:\nid,text,level\n" + "1,a,b\n" * 20 + "Thanks",
    "Well, read this.\n\n" + "It rains, it pours.\nNobody knows why.\n" * 10,
]


@pytest.mark.parametrize(("name", "delimiter"), [("q.tsv", "\t"), ("q.csv", ","), ("q.csv", ";")])
@pytest.mark.parametrize("columns", [["prompt"], ["id", "prompt"], ["prompt", "id"]], ids="+".join)
@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_NONNUMERIC], ids=["pandas", "R"])
def test_cells_of_many_lines_are_read_whole(tmp_path, name, delimiter, columns, quoting):
    for cell in LONG_CELLS:
        prompts = [cell, "Hi", 'Say "no"']
        with (tmp_path / name).open("w", newline="") as file:
            writer = csv.DictWriter(
                file, columns, "", "ignore", delimiter=delimiter, quoting=quoting, lineterminator="\n"
            )
            writer.writeheader()
            writer.writerows({"id": id, "prompt": text} for id, text in enumerate(prompts))
        assert [row["prompt"] for row in rows_of(tmp_path / name)] == prompts


def test_a_table_in_a_cell_is_read_once_every_prompt_is_quoted(read):
    cell = "Add:" + "\n2,3" * 20
    assert [row["prompt"] for row in read("q.csv", f'"id","prompt"\n1,"{cell}"\n2,"Hi"\n')] == [cell, "Hi"]


@pytest.mark.parametrize(
    "title", ["Question\n\n", "Prompt\n", "Question, set 2\n", "Question,,\n,,\n", "Text\nby Ann\n"]
)
@pytest.mark.parametrize("text", ["id,question,answer\n1,a,b\n", "id,prompt\n1,a\n", "id; prompt\n1; a\n"])
def test_a_title_may_be_the_name_of_a_prompts_column(read, title, text):
    assert read("q.csv", title + text) == read("clean.csv", text)


def test_two_lines_that_could_each_be_the_header_are_named(read):
    with pytest.raises(CommandError, match="line 1 or line 3 could be the header"):
        read("q.csv", "Prompt\n\nquestion\nWhy?\n")


@pytest.mark.parametrize(
    ("text", "prompts"),
    [
        ("prompt\nExplain context, query, and key\n", ["Explain context, query, and key"]),
        ("prompt\nWhy?\ntext\n", ["Why?", "text"]),
        (",prompt\n0,text\n1,b\n", ["text", "b"]),
        ("prompt,kind\nWhy?,question\n", ["Why?"]),
    ],
)
def test_a_row_that_has_a_columns_name_stays_a_row(read, text, prompts):
    assert [row["prompt"] for row in read("q.csv", text)] == prompts


def test_a_quotation_in_one_column_keeps_its_quotes(read):
    prompts = ["Who said this?", '"To be or not to be"', "Bye"]
    assert [row["prompt"] for row in read("q.csv", table("", prompts))] == prompts


@pytest.mark.parametrize("prompts", [['"To be"', '"a, b"', "c"], ['"To be, or not"', "Well, who?"]])
def test_a_quotation_among_cells_that_a_program_may_have_quoted_is_named(read, prompts):
    with pytest.raises(CommandError, match=r'line 2: the quotes around this cell .*: "To be'):
        read("q.csv", table("", prompts))
