"""Files as people save them."""

import datetime
import io
import json

import openpyxl
import pytest

from abreast import AbreastError
from abreast.evaluate.data import DataLocations, open_dataset

from support.datasets import as_csv, task, write_lines

HEADER = ["question", "A", "B", "C", "answer"]
ROWS = [["中国的首都是？", "上海", "北京", "", "B"], ['Say "1,5";\nthen', "007", "NA", "1.50", "C"]]
SPELLINGS = [["OptionA", "option_b", "Answer C"], ["option1", "choice 2", "选项3"], ["A.", "B)", "(C)"]]
CLEAN = as_csv([HEADER, *ROWS])
RECORDS = [dict(zip(HEADER, row, strict=True)) for row in ROWS]
LINES = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)


def workbook(*sheets, formats=()):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for rows in sheets:
        sheet = book.create_sheet()
        for row in rows:
            sheet.append(row)
    for place, pattern in dict(formats).items():
        sheet[place].number_format = pattern
    book.save(data := io.BytesIO())
    return data.getvalue()


@pytest.fixture
def load(tmp_path):
    def read(name, content):
        (path := tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        items = open_dataset(str(path), DataLocations(None)).subjects[0].items
        return [(item.fields["question"], dict(item.options), item.gold) for item in items]

    return read


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", CLEAN),
        ("a.csv", "\ufeff" + CLEAN.replace("\n", "\r\n") + "\r\n"),
        ("a.csv", CLEAN.replace("\n", "\r")),
        ("a.csv", CLEAN.encode("gbk")),
        ("a.txt", as_csv([HEADER, *ROWS], delimiter="\t").encode("utf-16")),
        ("a.csv", "sep=;\n" + as_csv([HEADER, *ROWS], delimiter=";")),
        ("A.CSV", as_csv([[" Question", "a", "b ", "c", "ANSWER"], *ROWS])),
        ("a.csv", as_csv([["题目", "选项A", "选项B", "选项C", "答案"], *ROWS])),
        ("a.csv", as_csv([["Question bank", "", ""], [], HEADER, ROWS[0], [""] * 5, [], ROWS[1]])),
        ("a.csv", as_csv([["question"], HEADER, *ROWS])),
        ("a.csv", as_csv([["", *HEADER, "", ""], *(["1", *row, "", ""] for row in ROWS)])),
        ("a.csv", as_csv([HEADER, ROWS[0], HEADER, ROWS[1]])),
        ("a.csv", as_csv([row[::-1] for row in (HEADER, *ROWS)])),
        ("a.csv", as_csv([HEADER, [*ROWS[0][:4], "北京"], [*ROWS[1][:4], " c. "]])),
        ("a.jsonl", "\ufeff" + LINES.replace("\n", "\r\n\r\n")),
        ("a.jsonl", LINES.replace('"1.50"', "1.50").replace('""', "null").encode("utf-16")),
        *(("a.csv", as_csv([["question", *names, "answer"], *ROWS])) for names in SPELLINGS),
        ("a.jsonl", "\n".join(json.dumps({"question": it[0], "options": it[1:4], "answer": it[4]}) for it in ROWS)),
        ("a.json", json.dumps(RECORDS, indent=2)),
        pytest.param("a.xlsx", workbook([HEADER, *ROWS]), id="xlsx"),
        pytest.param(
            "a.xlsx", workbook([["Notes"]], [["Bank"], [], [None, *HEADER], *([1, *it] for it in ROWS)]), id="sheet 2"
        ),
        pytest.param(
            "a.xlsx",
            workbook([HEADER, ROWS[0], [ROWS[1][0], 7, "NA", 1.5, "C"]], formats={"B3": "000", "D3": "0.00_ "}),
            id="numbers",
        ),
    ],
)
def test_it_gives_the_clean_files_items(load, name, content):
    assert load(name, content) == [
        ("中国的首都是？", {"A": "上海", "B": "北京"}, "B"),
        ('Say "1,5";\nthen', {"A": "007", "B": "NA", "C": "1.50"}, "C"),
    ]


def test_a_workbooks_cells_are_the_text_that_it_shows(load):
    cells = [8.0, 0.1 + 0.2, 0.125, 12345678901234, datetime.datetime(2024, 3, 1), True]
    book = workbook([["问题", "答案"], *(["q", cell] for cell in cells)], formats={"B4": "0%"})
    assert [gold for *_, gold in load("a.xlsx", book)] == ["8", "0.3", "13%", "12345678901234", "2024-03-01", "TRUE"]


@pytest.mark.parametrize("encoding", ["utf-8", "gbk", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("answer", ["立", "产品", "aOH滴定$H_", "x"])
def test_a_short_file_is_read_in_its_own_encoding(load, encoding, answer):
    assert load("a.csv", f"question,answer\nq,{answer}\x1a".encode(encoding)) == [("q", {}, answer)]


def test_a_conversations_turns_are_taken_by_role(tiny, tmp_path):
    turns = [("system", "Be brief."), ("gpt", "Hi."), ("human", "One?"), ("gpt", "1"), ("human", "Two?"), ("gpt", "2")]
    rows = [{"conversations": [{"from": role, "value": text} for role, text in turns]}]
    rows.append({"messages": [{"role": "user", "content": "Three?"}], "answer": 3})
    made = task(tiny, write_lines(tmp_path / "a.jsonl", rows))
    assert [[it["content"] for it in made.messages(job)] + [job.item.gold] for job in made.jobs] == [
        ["Be brief.", "One?", "1", "Two?", "2"],
        ["Three?", "3"],
    ]


def test_questions_and_answers_in_a_tsv_that_never_quotes(load):
    assert load("a.tsv", 'question\tanswer\n"Hi" means?\thello\n') == [('"Hi" means?', {}, "hello")]
    assert len(load("a.tsv", 'question\tanswer\n"Open\tx\nb\ty\n5"\tz\n')) == 3


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", LINES + '{"question": "x", \n' + LINES, "a.jsonl, line 3: this is not JSON"),
        ("a.jsonl", LINES + "7\n", "line 3: .* is not an object"),
        ("a.jsonl", LINES + '{"question": "\\ud800", "answer": "A"}', "line 3: .* half a character"),
        ("a.csv", CLEAN + "q,a,b,c,D\n", "a.csv, line 5: the answer 'D' is not one of the letters A, B, C"),
        ("a.csv", CLEAN + "q,1,2,3,2\n", "line 5: the answer '2'"),
        ("a.csv", CLEAN + "q,a,b\n", "line 5: answer is empty"),
        ("a.csv", CLEAN + ",a,b,c,A\n", "line 5: question is empty"),
        ("a.csv", CLEAN + "q,a,,c,A\n", "line 5: option B is empty"),
        ("a.csv", CLEAN + "q, more,a,b,c,A\n", "line 5: it has 6 cells for 5 columns"),
        ("a.csv", CLEAN + '"q,a,b,c,A\nq,a,b,c,A\n', "line 5: a quotation mark is not closed"),
        ("a.csv", "question,A,B,B,answer\nq,a,b,c,A", "line 1: the column 'B' is there twice"),
        ("a.csv", "question,A,B,anwser\nq,a,b,A", "no column 'answer'.*Is it 'anwser'"),
        ("a.csv", as_csv(ROWS), "line 1: .* no row names the columns"),
        ("a.csv", "question,answer\n", "no rows of data"),
        ("a.csv", "question,one,two,answer\nq,a,b,A", "line 2: the answers are letters"),
        ("a.csv", "question,A,B,C,D,E,answer\nq,1,2,,,5,A", "option C is empty"),
        ("a.jsonl", '{"question": "q", "choices": [1, 2, 3], "answer": 2}', "the answer '2' is not one"),
        ("a.csv", "", "it is empty"),
        ("a.csv", "question,answer\ncafé,x\n".encode("latin-1"), r"not UTF-8 text \(see line 2\)"),
        ("a.csv", CLEAN + "\0\0", "line 5: it holds a zero byte"),
        ("a.xlsx", b"PK\x03\x04rest", "workbook.*CSV UTF-8"),
        ("a.xls", b"\xd0\xcf\x11\xe0rest", "old or encrypted workbook"),
        pytest.param(
            "a.xlsx",
            workbook([["question", "answer"], [], ["q", "#N/A"], ["q", "x"]]),
            "'Sheet', row 3: answer is empty",
            id="#N/A",
        ),
        ("a.csv", "question,answer\nGröße,Müller\n".encode("cp1252"), "not UTF-8 text"),
        ("a.csv", "question\nWhy?\n", "name a --judge"),
    ],
)
def test_a_fault_is_named_with_its_file_and_line(load, name, content, message):
    with pytest.raises(AbreastError, match=message):
        load(name, content)
