"""The decoder on any bytes, and chat templates wherever they are kept."""

import pytest
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from abreast import LLM, AbreastError, SamplingParams
from abreast.text.reply import ReplyText
from abreast.text.tokenizer import Tokenizer

from support.checkpoints import BOS, TEMPLATE, edit_json

HELLO = [{"role": "user", "content": "hello"}]
QUICK = settings(derandomize=True, database=None, max_examples=300, deadline=None)


def decode(pieces, stops=()):
    reply = ReplyText(pieces, stops, keep_stop=False, skipped=())
    if not any(reply.add(token) for token in range(len(pieces))):
        reply.finish()
    return "".join(reply.chunks)


@QUICK
@given(st.lists(st.binary(max_size=3) | st.sampled_from([b"\xe4", b"\xbd\xa0", b"\xf0\x9f", b"\x99\x82"])))
def test_any_bytes_decode_as_they_would_at_once(pieces):
    assert decode(pieces) == b"".join(pieces).decode(errors="replace")


@QUICK
@given(st.lists(st.text("ab好", max_size=3)), st.lists(st.text("ab好", min_size=1, max_size=4), max_size=3))
def test_a_stop_is_found_wherever_the_tokens_are_cut(pieces, stops):
    whole = "".join(pieces)
    found = [(whole.find(stop) + len(stop), whole.find(stop)) for stop in stops if stop in whole]
    assert decode([piece.encode() for piece in pieces], stops) == whole[: min(found)[1] if found else None]


def test_each_byte_token_is_its_byte(tiny):
    pieces = Tokenizer(tiny).pieces
    assert b"".join(pieces[token] for token in range(256)) == bytes(range(256))
    assert (pieces[BOS], pieces[300]) == (b"<s>", b"")


def test_settings_saved_in_the_tokenizer_do_not_cut_prompts(folder):
    truncation = {"direction": "Right", "max_length": 3, "strategy": "LongestFirst", "stride": 0}
    edit_json(folder / "tokenizer.json", truncation=truncation, post_processor=None)
    listed = {"260": {"content": "<tool>", "special": False}}
    edit_json(folder / "tokenizer_config.json", add_bos_token=True, added_tokens_decoder=listed)
    tokenizer = Tokenizer(folder)
    assert tokenizer.encode("abcd<tool>") == tokenizer.encode("<s>abcd<tool>") == [BOS, 97, 98, 99, 100, 260]


def test_a_template_is_found_in_each_of_its_places(folder, tiny):
    expected = Tokenizer(tiny).apply_chat_template(HELLO)
    edit_json(folder / "tokenizer_config.json", chat_template=[{"name": "default", "template": TEMPLATE}])
    assert Tokenizer(folder).apply_chat_template(HELLO) == expected
    edit_json(folder / "tokenizer_config.json", chat_template="stale")
    (folder / "chat_template.jinja").write_text("{% generation %}" + TEMPLATE + "{% endgeneration %}", "utf-8-sig")
    assert Tokenizer(folder).apply_chat_template(HELLO) == expected


@pytest.mark.parametrize(("template", "named"), [(None, "no chat template"), ("{% for %}", "error on line 1")])
def test_without_a_sound_template_only_chat_is_refused(folder, capsys, template, named):
    edit_json(folder / "tokenizer_config.json", chat_template=template)
    with LLM(folder) as llm:
        assert named in capsys.readouterr().err
        assert llm.generate("a")[0].finished and llm.chat(HELLO, chat_template=TEMPLATE)[0].finished
        with pytest.raises(AbreastError, match=f"{named}.*--chat-template"):
            llm.chat(HELLO)
    (folder / "mine.jinja").write_text(TEMPLATE)
    with LLM(folder, chat_template=folder / "mine.jinja") as llm:
        assert llm.chat(HELLO)[0].prompt == "<s>[user]hello<eot>[assistant]"
    for chosen in ("{% for %}", "missing.jinja"):
        with pytest.raises(AbreastError, match="chat_template"):
            LLM(folder, chat_template=chosen)


@pytest.mark.parametrize(
    "shape",
    [
        {"truncation": True, "max_length": 4},
        {"padding": True},
        {"padding": "max_length", "max_length": 40, "return_tensors": "np"},
        {"padding": True, "truncation": True, "max_length": 29, "return_tensors": "pt"},
    ],
)
def test_cutting_and_padding_equal_transformers(folder, shape):
    edit_json(folder / "tokenizer_config.json", pad_token="<pad>", padding_side="left")
    ours, theirs = Tokenizer(folder), transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    chats = [HELLO, [{"role": "user", "content": "a longer one"}]]
    for call in (
        lambda tokenizer: tokenizer(["a", "abcdef"], **shape),
        lambda tokenizer: tokenizer.apply_chat_template(chats, return_dict=True, **shape),
    ):
        for key in ("input_ids", "attention_mask"):
            assert repr(call(ours)[key]) == repr(call(theirs)[key])


def test_a_template_can_be_assigned_and_spaces_cleaned_up(tiny):
    tokenizer = Tokenizer(tiny)
    tokenizer.chat_template = "{{ messages[0].content }} , do n't !"
    ids = tokenizer.apply_chat_template(HELLO)
    assert tokenizer.batch_decode([ids], clean_up_tokenization_spaces=True) == ["hello, don't!"]


def test_a_huge_text_is_truncated_without_encoding_all_of_it(llm, monkeypatch):
    tokenizer, sizes = llm.get_tokenizer(), []
    encode = tokenizer.encode
    monkeypatch.setattr(tokenizer, "encode", lambda text, *rest: (sizes.append(len(text)), encode(text, *rest))[1])
    text = "abcdefg" * 5_000_000
    (output,) = llm.generate(text, SamplingParams(truncate_prompt_tokens=900, max_tokens=1))
    assert bytes(output.prompt_token_ids).decode() == text[-900:] and sum(sizes) < 50_000
