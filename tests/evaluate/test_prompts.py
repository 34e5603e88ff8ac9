"""The expected strings follow OpenCompass 0.5.3 and lm-evaluation-harness 0.4.13."""

import pytest

from abreast import AbreastError

from support.datasets import task, write, write_lines

OPTIONS = "A. w\nB. x\nC. y\nD. z"
SHOTS = [(f"d{number}?", "ABCDA"[number]) for number in range(5)]


def ceval(question):
    return f"以下是中国关于计算机网络考试的单项选择题，请选出其中的正确答案。\n{question}\n{OPTIONS}\n答案: "


def first(*arguments, **options):
    made = task(*arguments, **options)
    return made.prompt(made.jobs[0])


def test_ceval(roomy, data):
    shots = [f"{ceval(question)}\n{answer}" for question, answer in SHOTS]
    assert first(roomy, "ceval_ppl", data) == ("\n\n\n".join(shots) + "\n" * 5 + ceval("v0?") + "\n", list("ABCD"))
    assert first(roomy, "ceval_gen", data, chat=False) == ("\n".join([*shots, ceval("v0?")]), [])


def test_cmmlu(roomy, data):
    text, endings = first(roomy, "cmmlu_ppl", data)
    lead = "以下是关于解剖学的单项选择题，请直接给出正确答案的选项。\n题目："
    assert text.endswith(f"答案是: A\n\n\n\n\n{lead}v0?\n{OPTIONS}\n") and endings[1] == "答案是: B"


def test_mmlu(roomy, data):
    header = "The following are multiple choice questions (with answers) about  college biology.\n\n"
    shots = "".join(f"{question}\n{OPTIONS}\nAnswer: {answer}\n\n" for question, answer in SHOTS)
    assert first(roomy, "mmlu_ppl", data) == (f"{header}{shots}v0?\n{OPTIONS}\nAnswer:", [" A", " B", " C", " D"])


def test_gsm8k_and_xsum(roomy, data):
    text, _ = first(roomy, "gsm8k_gen", data, chat=False)
    assert text.count("The answer is") == 4 and text.endswith(
        "\n\nQuestion: How many?\nLet's think step by step\nAnswer:"
    )
    xsum = task(roomy, "xsum_gen", data, chat=False)
    (job,) = xsum.jobs
    assert xsum.prompt(job).text.startswith("Document：The dam {broke}.\nBased on")


def test_the_two_hellaswags(roomy, data):
    assert first(roomy, "hellaswag_ppl", data)[0] == "A man\n"
    text, endings = first(roomy, "hellaswag", data)
    assert (text, endings[0]) == ("Rowing: A man", " sits.")
    (data / "hellaswag/hellaswag.jsonl").unlink()
    write(data / "hellaswag/hellaswag_val_full.txt", "Rowing: A man\n1\nsits.\nb\nc\nd\n")
    assert first(roomy, "hellaswag", data) == (text, [" sits.", " b", " c", " d"])


def test_a_chat_model_gets_shots_as_turns_and_one_bos(roomy, data):
    made = task(roomy, "ceval_gen", data)
    text = made.prompt(made.jobs[0]).text
    assert text.startswith(f"<s>[user]{ceval('d0?')}<eot>[assistant]A<eot>") and text.endswith("<eot>[assistant]")
    assert made.encode(text).count(256) == 1
    assert first(roomy, "ceval_ppl", data, chat=True) == first(roomy, "ceval_ppl", data, chat=False)


def test_a_meta_template(roomy, data):
    meta = {
        "begin": "<b>",
        "end": "<e>",
        "round": [{"role": "HUMAN", "begin": "H:", "end": ";"}, {"role": "BOT", "begin": "B:", "end": "."}],
    }
    assert first(roomy, "hellaswag_ppl", data, meta_template=meta)[0] == "<b>H:A man;B:"
    assert first(roomy, "hellaswag_ppl", data, meta_template=meta)[1][0] == "sits..<e>"
    assert first(roomy, "ceval_gen", data, meta_template=meta)[0].endswith(f"B:A.H:{ceval('v0?')};B:")
    assert first(roomy, "ceval_ppl", data, meta_template=meta)[0].endswith(f"B:A.\n\nH:{ceval('v0?')};B:")


def test_shots_are_dropped_from_the_last_and_room_is_kept_for_the_reply(roomy, data):
    made = task(roomy, "ceval_ppl", data, max_seq_len=450)
    text = made.prompt(made.jobs[0]).text
    assert "d1?" in text and "d2?" not in text and made.is_cut(made.jobs[0])
    made = task(roomy, "ceval_gen", data, chat=False, engine={"max_model_len": 450}, max_out_len=100)
    assert made.jobs[0].shots == 1 and made.jobs[0].tokens <= 450


def test_a_long_question_loses_its_middle_and_keeps_its_instruction(tiny, data):
    write_lines(data / "Xsum/dev.jsonl", [{"dialogue": "Start " + "x" * 100_000, "summary": "s"}])
    made = task(tiny, "Xsum_gen", data)
    text = made.prompt(made.jobs[0]).text
    assert "Document：Start" in text and text.endswith("summary:<eot>[assistant]")
    assert len(made.encode(text)) == 1024 - 256
    with pytest.raises(AbreastError, match=r"even when it is cut\. Raise max_seq_len"):
        task(tiny, "Xsum_gen", data, max_seq_len=8)


def test_a_copied_definition_works_and_its_faults_are_named(roomy, data, tmp_path):
    own = write(tmp_path / "mine.toml", 'extends = "ceval_ppl"\nshots = 0\nlayout = "text"\nhuman = "{Question} "\n')
    assert first(roomy, own, data) == ("v0? ", list("ABCD"))
    for text, message in [
        ('extends = "ceval_ppl"\nshot = 1', "mine.toml, 'shot' is not a key.*'shots'"),
        ('extends = "mine.toml"', "not a definition"),
        ('extends = "ceval_ppl"\nhuman = "{qestion}"', "no column 'qestion'.*'question'"),
        ('extends = "ceval_ppl"\nshots = 9', "has 5 rows for 9 shots"),
        ('extends = "ceval_ppl"\nbot = "A"', "bot must hold"),
        ('files = ["a.csv"]', "scoring must be one of"),
        ("shots = ", "not valid TOML"),
    ]:
        with pytest.raises(AbreastError, match=message):
            task(roomy, write(own, text), data)
