import pytest

from abreast.evaluate.data import Item
from abreast.evaluate.grading import grade_reply

CITIES = {"A": "Rome", "B": "Paris", "C": "北京", "D": "Oslo"}


@pytest.mark.parametrize(
    "reply",
    ["12,000", "12{,}000", "12000.0", "It is 12000, in total", "$12,000.", "24000-12000", r"12\,000", "1,2, 12000"],
)
def test_thousands_separators_do_not_split_a_number(reply):
    assert grade_reply("number", Item({}, {}, "12000"), reply)["scores"] == {"accuracy": 1}


@pytest.mark.parametrize(
    ("reply", "found"),
    [("", None), ("many", None), ("it is -3.", "-3"), ("-$5", "-5"), ("about .5", ".5"), ("<think>12000", None)],
)
def test_other_numbers_are_wrong_and_none_is_unparsed(reply, found):
    assert grade_reply("number", Item({}, {}, "12000"), reply) == {"prediction": found, "scores": {"accuracy": 0}}


@pytest.mark.parametrize(
    ("reply", "found"),
    [
        ("B", "B"),
        ("\nb.", "B"),
        ("Ｂ", "B"),
        ("The answer is C", "C"),
        ("答案是D。", "D"),
        ("选B，因为A不对", "B"),
        ("Not A, since the answer is (B)", "B"),
        ("A\nQuestion: and this?\nAnswer: B", "A"),
        ("A. Rome\nB. Paris\nThe answer is option C", "C"),
        ("Option A is wrong. The answer is C.", "C"),
        ("A项错误，故选C", "C"),
        ("Answer: A since B is in France", "A"),
        ("A city such as Paris", "B"),
        ("A is right", "A"),
        ("<think>A or B</think>D", "D"),
        ("首都是北京", "C"),
        ("Rome or Paris", None),
        ("DNA", None),
        ("E", None),
        ("", None),
    ],
)
def test_a_letter_must_stand_alone(reply, found):
    assert grade_reply("letter", Item({}, CITIES, "B"), reply)["prediction"] == found


@pytest.mark.parametrize(
    ("reply", "gold", "right"),
    [
        (" paris.\nIt is", "Paris", 1),
        ("北京。", "北京", 1),
        ("1,000", "1000.0", 1),
        ("Not Paris", "Paris", 0),
        (".5", "5", 0),
        (".5", "0.5", 1),
        ("0.0000001", "0.0000009", 0),
    ],
)
def test_exact_match(reply, gold, right):
    assert grade_reply("exact", Item({}, {}, gold), reply)["scores"] == {"accuracy": right}


def test_rouge_is_of_the_first_line_without_stemming():
    scores = grade_reply("rouge", Item({}, {}, "The dam broke today"), "\nthe dam breaks\nthe dam broke today")[
        "scores"
    ]
    assert scores == pytest.approx({"rouge1": 4 / 7, "rouge2": 2 / 5, "rougeL": 4 / 7, "rougeLsum": 4 / 7})
