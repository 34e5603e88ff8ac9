import pytest

from abreast import AbreastError
from abreast.evaluate.definition import Definition
from abreast.evaluate.grading import grade_reply
from abreast.evaluate.items import Item, items_of
from abreast.evaluate.scorers import code
from abreast.evaluate.tables import Row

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
        ("A 不对。答案应该是C", "C"),
        (r"A is wrong, so \boxed{\text{C}}", "C"),
        ("Answer: A\nNo, that was a slip. Answer: C", "C"),
        ("A\nWait, no. The answer is C.", "C"),
        ("Answer: A\nHmm, actually C is the correct answer.", "C"),
        ("答案：A。不对，应该是C。", "C"),
        ("答案：C\n解析：A正确，B正确，D正确。", "C"),
        ("The answer is C. Answer A is wrong.", "C"),
        ("The answer is not A. It is C.", "C"),
        ("Answer: C\n\nQuestion: and this?\nAnswer: B", "C"),
        ("C\n\nAnd this?\nA. x\nB. y\nAnswer: B", "C"),
        ("Question: which?\nA. Rome\nB. Paris\nAnswer: B", "B"),
        ("A. Rome is in Italy\nB. Paris is in", None),
        ("I would say B", "B"),
        ("C. 北京\n解析：A正确，B正确。", "C"),
        *(
            (f"A and B are close. {ending}", "C")
            for ending in (
                *("**Answer:** C", "ANSWER: $C", "answer: c", "The answer is (c).", "The correct option is **C**"),
                *("The answer would be C", "Final answer:\n\nC", r"$\boxed{\textbf{(C)}}$", r"\boxed{\mathrm{C}}"),
                *("<answer>C</answer>", '{"answer": "C"}', "I choose C", "I'd go with option C.", "C is correct."),
                *("The answer to the question is: (C)", "The answer is therefore C", "Correct option: C", "So C."),
                *(
                    "答案选项应该为C",
                    "答案应选Ｃ",
                    "【答案】C",
                    "正确答案是：「C」",
                    "所以选择C",
                    "故答案为C",
                    "本题选C",
                ),
                *(
                    "C是正确答案",
                    "选项C正确",
                    "说法错误的是C",
                    "只有选项C是对的",
                    "因此C。",
                    "不选A，选C",
                    "正确选项：C",
                ),
            )
        ),
        *(
            (f"Answer: A\n{correction}", "C")
            for correction in (
                *(
                    "Correction: C",
                    "Wait, I meant C.",
                    "Actually, it's C.",
                    "Hmm... no, C.",
                    "等等，我改成C",
                    "更正：C",
                ),
                *("不对，是C", "答：C", "應該選C", "答案為C", "[[C]]", "<|begin_of_box|>C<|end_of_box|>"),
            )
        ),
        *(
            (f"Answer: C\n{aside}", "C")
            for aside in (
                *("If the answer was A, it would be south.", "Some think the answer is A.", "It is [[A, B], [B, A]]"),
                *("如果答案是A，则矛盾。", "很多人误以为答案是A。", "不应该选A", "问：那个呢？\n答：A"),
            )
        ),
        ("A、B、D均错误，C正确", "C"),
        ("Answer: A\nIf it is north then the answer is C", "C"),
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


@pytest.mark.parametrize(
    ("reply", "found"),
    [
        (r"\boxed{18} eggs over 2 days", "18"),
        (r"\boxed{7}, or rather $\boxed{\$1{,}800 \text{ in 2 days}}$", "1800"),
        ("The answer is 18 eggs over 2 days.", "18"),
        ("The answer is 9 * 2 = 18. That took 2 steps.", "18"),
        ("**Final Answer:** $18\n(Checked in 2 ways.)", "18"),
        ("答案是１８个，用了2天", "18"),
        ("#### 18\nIn 2 days", "18"),
        ("Answer: 18 eggs\nIt took 2 days", "18"),
        ("Answer: 16 - 7 = 9 eggs.\nShe makes $18.", "18"),
        ("Answer:\n1. She has 9.\n2. She makes 18", "18"),
        ("#### 1. Eggs\nShe makes 18", "18"),
        ("The answer is 9.\nNo, the answer is 18, after 2 tries", "18"),
        (r"\boxed{-\frac{1}{2}}", "-0.5"),
        *(
            (reply, "18")
            for reply in (
                *("She makes **$18** a day for 2 days.", "她每天赚 **18** 元（共2天）。", "**1. Eggs** She makes 18"),
                *("<answer>18</answer> in 2 days", '{"answer": 18, "days": 2}', r"The answer is $\mathbf{18}$ over 2"),
                *(
                    "Answer: 18 eggs over 2 days",
                    "Answer: 3 eggs for 6 days is 18",
                    "The answer to this problem is 18 in 2",
                ),
                *("The answer is 18 because 20 - 18 = 2", "答案是18，因为20-18=2", "The answer is 18 (since 18/2 = 9)"),
                *("The answer is 3 * (4 + 2) = 18", "Take **9** eggs.\nThat makes 18."),
            )
        ),
    ],
)
def test_an_announced_number_wins_over_the_last(reply, found):
    assert grade_reply("number", Item({}, {}, "18"), reply)["prediction"] == found


@pytest.mark.parametrize(
    ("scoring", "reply", "gold", "right"),
    [
        ("contains", "The capital of France is Paris.", "Paris", 1),
        ("contains", "Let me see.\n\nIt is **PARIS**!", "Paris", 1),
        ("contains", "中国的首都是北京。", "北京", 1),
        ("contains", "它成立于 1949 年。", "1949年", 1),
        ("contains", "It is not Paris.", "Paris", 0),
        ("contains", "这个说法不对", "对", 0),
        ("contains", "A Parisian suburb", "Paris", 0),
        ("contains", "<think>Paris?</think>Rome", "Paris", 0),
        ("contains", "There are 7 days in 1 week.", "7", 1),
        ("contains", "It costs $1,000.00", "1000", 1),
        ("contains", "A spider has eight legs.", "8", 1),
        ("contains", "十八条", "8", 0),
        ("contains", "It is 18, or 8.5", "8", 0),
        ("contains", "8 and 1 make nine, so the answer is 9", "8", 0),
        ("contains", "It is Newton’s first law", "Newton's first law", 1),
        ("contains", "Nile, I think", "The Nile", 1),
        ("contains", "他写了“红楼梦”", "《红楼梦》", 1),
        ("contains", "是**北京**市", "北京市", 1),
        ("contains", "In 1939–1945", "1939-1945", 1),
        ("contains", "At 100 °C", "100°C", 1),
        ("contains", "It is $1,000", "$1000", 1),
        ("contains", r"It is \(\frac{1}{2}\)", "1/2", 1),
        ("contains", "There are twenty-four, as of 2006.", "24", 1),
        ("contains", "一共二十个", "20", 1),
        ("contains", "一周有7天", "七", 1),
        ("contains", "一共有五个", "1", 0),
        ("contains", "No one knows.", "1", 0),
        ("contains", "Two hundred and five", "5", 0),
        ("numeric", "About 0.50 of it", "1/2", 1),
        ("numeric", "12 or 13", "12 kg", 0),
        ("regex", "It is grey.", "gr[ae]y", 1),
        ("regex", "It is green.", "gr[ae]y", 0),
        ("math", r"So it is $\boxed{0.5}$ after 2 steps.", r"\frac{1}{2}", 1),
        ("math", r"\boxed{(3, \pi/2)}", r"\left( 3, \frac{\pi}{2} \right)", 1),
        ("math", r"\boxed{25}", "025", 1),
        ("math", r"\boxed{\text{Evelyn}}", r"\text{Evelyn}", 1),
        ("math", r"\boxed{2\sqrt{3}}", r"3\sqrt{2}", 0),
    ],
)
def test_scorers_of_open_answers(scoring, reply, gold, right):
    assert grade_reply(scoring, Item({}, {}, gold), reply)["scores"] == {"accuracy": right}


def item_with(scoring, answer):
    return items_of([Row("row 1", {"question": "?", "answer": answer})], Definition("own", scoring, files=["own"]))[0]


@pytest.mark.parametrize("scoring", ["number", "numeric"])
@pytest.mark.parametrize("answer", ["1/2", r"\frac{1}{2}", "Halve 1.\n#### 1/2", "0.5"])
def test_an_answer_that_is_a_fraction_is_not_its_denominator(scoring, answer):
    item = item_with(scoring, answer)
    assert [grade_reply(scoring, item, reply)["scores"]["accuracy"] for reply in ("0.5", "2")] == [1, 0]


@pytest.mark.parametrize("answer", ["5", "[]", "null", "[5]", "[[[], {}]]", "no commas"])
def test_an_answer_that_lists_no_instructions_is_refused(answer):
    with pytest.raises(AbreastError, match=r"row 1: the answer .* is no list of \[instruction, kwargs\] pairs"):
        item_with("instructions", answer)


def test_working_that_repeats_the_question_chooses_no_option():
    item = Item({"question": "Halve 8, and add 2."}, {"A": "2", "B": "6"}, "B")
    replies = "Step 1: read it.\nWe must add 2 to", "Half is 4.\nThat makes 6.", "2\nI think."
    assert [grade_reply("letter", item, reply)["prediction"] for reply in replies] == [None, "B", "A"]


def test_code_in_an_indented_block_is_not_nested_in_the_prompts_function():
    assert code.from_chat("1. Use this:\n   ```python\n   def f():\n       return 1\n   ```", "f").startswith("def f")


def test_a_pattern_finds_the_answer():
    def found(reply):
        return grade_reply("regex", Item({}, {}, "Paris"), reply, r"City: (\w+)")

    assert found("City: Rome\nCity: paris") == {"prediction": "paris", "scores": {"accuracy": 1}}
    assert found("Paris") == {"prediction": None, "scores": {"accuracy": 0}}


def test_rouge_is_of_the_first_line_without_stemming():
    scores = grade_reply("rouge", Item({}, {}, "The dam broke today"), "\nthe dam breaks\nthe dam broke today")[
        "scores"
    ]
    assert scores == pytest.approx({"rouge1": 4 / 7, "rouge2": 2 / 5, "rougeL": 4 / 7, "rougeLsum": 4 / 7})
