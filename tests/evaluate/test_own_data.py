"""Files as people save them."""

import json

import pytest

from abreast import AbreastError
from abreast.evaluate.data import DataLocations, open_dataset

from support.datasets import as_csv

HEADER = ["question", "A", "B", "C", "answer"]
ROWS = [["中国的首都是？", "上海", "北京", "", "B"], ['Say "1,5";\nthen', "007", "NA", "1.50", "C"]]
SPELLINGS = [["OptionA", "option_b", "Answer C"], ["option1", "choice 2", "选项3"], ["A.", "B)", "(C)"]]
CLEAN = as_csv([HEADER, *ROWS])
RECORDS = [dict(zip(HEADER, row, strict=True)) for row in ROWS]
LINES = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)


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
    ],
)
def test_it_gives_the_clean_files_items(load, name, content):
    assert load(name, content) == [
        ("中国的首都是？", {"A": "上海", "B": "北京"}, "B"),
        ('Say "1,5";\nthen', {"A": "007", "B": "NA", "C": "1.50"}, "C"),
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
    ],
)
def test_a_fault_is_named_with_its_file_and_line(load, name, content, message):
    with pytest.raises(AbreastError, match=message):
        load(name, content)
