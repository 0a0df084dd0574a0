import json

import numpy as np
import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

from course import labels
from course.errors import UserError
from course.text import fortunes, labelled, squad, windows
from tests.helpers.tutorials import samples

TEXTS = [('Süß, "sehr"\nsüß', "DE"), ("=1+1", "007")]
CLEAN = 'text,label\n"Süß, ""sehr""\nsüß",DE\n=1+1,007\n'


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        'Reviews, March\n\n Label ;id;TEXT;;\nDE ;1;"Süß, ""sehr""\nsüß";;\n;;;;\n007;2;=1+1',
        'text\tlabel\n"Süß, ""sehr""\nsüß"\tDE\ntext\tlabel\n=1+1\t007\n',
        '{"text": "Süß, \\"sehr\\"\\nsüß", "label": "DE"}\r\n\r\n{"Label": "007", "text": "=1+1"}',
        json.dumps([{"text": text, "label": label} for text, label in TEXTS], indent=2),
    ],
)
def test_tables_as_people_save_them(tmp_path, content):
    (path := tmp_path / "a.csv").write_bytes(content.encode())
    assert labelled.read(path) == TEXTS


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN.encode("cp1252"), "not UTF-8"),
        (CLEAN.encode("utf-16"), "not UTF-8"),
        (CLEAN.encode() + b"one, two,DE\n", "line 5, cannot be read: it has more cells"),
        (CLEAN.encode() + b'"open,DE\nnext,DE\n', "line 5, cannot be read"),
        (CLEAN.encode() + b"alone\n", "line 5, has no label"),
        (CLEAN.encode() + b"x,de\n", "both the labels 'DE' and 'de'"),
        (b'text\tlabel\n"open\t1\nclosed"\t2\n', "line 2, cannot be read: a quote opens"),
        (b"review,stars\na,1\n", "--text-column"),
        (b"text,label,label\n", "two columns named 'label'"),
        (b"text,label\n", "no rows"),
        (b"", "no header"),
        (b'{"text": "a", "label": 1}\n{"text": "b", "label": null}', "line 2, has no label"),
        (b'{"text": "a", "label": NaN}', "line 1, has the label 'NaN'"),
        (b'{"text": "a", "label": 1}\n{"text": "b", "lab', "line 2, is not JSON"),
        (b'{"text": "a", "label": 1}\n"b"', "line 2, is no JSON object"),
        (b'{"review": "a", "label": 1}', "needs 'text' once. Name yours with --text-column"),
        (b'[{"text": "a", "label": [1, 2]}]', "object 1, has several values as its label"),
    ],
)
def test_bad_tables_are_named(tmp_path, content, message):
    (path := tmp_path / "a.csv").write_bytes(content)
    with pytest.raises(UserError, match=message):
        labelled.read(path)


@pytest.mark.parametrize("label", ["NA", "N/A", "#N/A", "nan", "NULL", "None", "\\N", "#REF!"])
def test_a_missing_label_is_a_class_only_if_the_user_says_so(tmp_path, label):
    (path := tmp_path / "a.csv").write_text(f"text,label\na,none\nb,{label}\n".replace("none", "-"))
    with pytest.raises(UserError, match=r"line 3, has the label .* --allow-label"):
        labelled.read(path)
    assert labelled.read(path, allowed=[label]) == [("a", "-"), ("b", label)]


@pytest.mark.parametrize("twin", ["ne\u0301gatif", "n\xe9gatif\xa0", "\u200bn\xe9gatif"])
def test_labels_that_look_alike_are_one_class(tmp_path, twin):
    content = f"text,label\na,n\xe9gatif\nb,{twin}\nc,\xfcber\nd,\xfcber\n"
    (path := tmp_path / "a.csv").write_text(content, encoding="utf-8")
    labelled.check_no_strays(texts := labelled.read(path))
    train, validation, classes = labels.numbered(texts, texts[1:2])
    assert classes == ["n\xe9gatif", "\xfcber"]
    assert (train.labels.tolist(), validation.labels.tolist()) == ([0, 0, 1, 1], [0])


@pytest.mark.parametrize("delimiter", "\t|")
@pytest.mark.parametrize("text", ['"Great" film', '"Good" or "bad"', '"Never closed'])
def test_a_text_between_tabs_may_start_with_a_quote(tmp_path, text, delimiter):
    rows = [(text, "a"), ('He is 6" tall', "b"), ("plain", "a")]
    (path := tmp_path / "a.tsv").write_text(
        "\n".join(map(delimiter.join, [("text", "label"), *rows]))
    )
    assert labelled.read(path) == rows


def test_json_lines_take_numbers_as_labels_and_any_character_in_a_text(tmp_path):
    content = '{"text": "a\u2028b", "label": 0}\n{"text": "c", "label": true}\n'
    (path := tmp_path / "a.jsonl").write_text(content, encoding="utf-8-sig")
    assert labelled.read(path) == [("a\u2028b", "0"), ("c", "true")]
    path.write_text(f"// exported today\n{content}", encoding="utf-8")
    with pytest.raises(UserError, match="line 1, is not JSON"):
        labelled.read(path)


def test_questions_as_json_lines(tmp_path):
    asked = [("q", "cd", 3), ("r", None, 0)]
    rows = [{"text": ["cd"], "answer_start": [3]}, {"text": [], "answer_start": []}]
    lines = [
        {"context": "ab cd", "question": q, "answers": a} for q, a in zip("qr", rows, strict=True)
    ]
    (path := tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, lines)))
    assert squad.read(path) == squad.read(samples.squad(tmp_path / "a.json", "ab cd", *asked))
    path.write_text('{"context": "ab", "question": "q"}')
    with pytest.raises(UserError, match=r"line 1, is not in .* at answers"):
        squad.read(path)


def test_a_row_of_totals_does_not_become_a_class():
    labelled.check_no_strays(TEXTS * 2)
    with pytest.raises(UserError, match="Only the text 'Total' has the label '2'"):
        labelled.check_no_strays([*TEXTS * 2, ("Total", "2")])


def test_a_folder_of_texts(tmp_path):
    for name in ("train/good/1.TXT", "train/bad/2.txt", "train/bad/._2.txt"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(name, encoding="utf-8-sig")
    expected = [("train/bad/2.txt", "bad"), ("train/good/1.TXT", "good")]
    assert labelled.read(tmp_path / "train") == expected
    with pytest.raises(UserError, match="holds splits"):
        labelled.read(tmp_path)


def test_an_answer_s_offset_is_mended_only_where_that_is_certain(tmp_path):
    path = samples.squad(tmp_path / "a.json", "é ab cd ab", ("q", "cd", 6), ("q", "ab", 8))
    assert [question.start for question in squad.read(path)] == [5, 8]
    with pytest.raises(UserError, match="holds it 2 times"):
        squad.read(samples.squad(path, "é ab cd ab", ("q", "ab", 9)))
    path.write_text('{"data": [{"paragraphs": [{"qas": []}]}]}')
    with pytest.raises(UserError, match=r"at data\.0\.paragraphs\.0\.context"):
        squad.read(path)


@pytest.mark.parametrize(
    ("predicted", "answers", "expected"),
    [
        ("The cat!", ["dog", "cat"], (1, 1)),
        ("black cat", ["a big black dog"], (0, 0.4)),
        ("", [], (1, 1)),
        ("cat", [], (0, 0)),
    ],
)
def test_squad_s_scores(predicted, answers, expected):
    assert squad.score(predicted, answers) == expected


WORDS = [f"w{index}" for index in range(40)]
VOCABULARY = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "##e", *WORDS]
TOKENIZER = tokenizers.BertWordPieceTokenizer({word: i for i, word in enumerate(VOCABULARY)})


@given(st.integers(0, 38), st.integers(1, 2), st.integers(14, 100))
def test_logits_at_the_targets_give_back_the_answer(first, count, length):
    words = [word.upper() + "é" for word in WORDS]  # of two tokens each
    passage, answer = "  ".join(words), "  ".join(words[first : first + count])
    questions = [
        squad.Question("w1 w2", passage, [answer], passage.index(answer)),
        squad.Question("w3", passage, [], 0),
    ]
    candidates = []
    for window in windows.cut(questions, TOKENIZER, length):
        assert len(window.token_ids) <= length
        logits = np.eye(length)[list(window.span)].T
        candidates.append((window.question, *windows.best_span(window, logits)))
    assert windows.scores(questions, candidates) == {"exact match": 1, "F1": 1}


def test_nan_logits_do_not_pass_for_declining():
    questions = [squad.Question("w1", "w2 w3", [], 0)]
    (window,) = windows.cut(questions, TOKENIZER, 16)
    for logit, score in ((0.0, 1), (np.nan, 0)):
        candidate = (0, *windows.best_span(window, np.full((16, 2), logit)))
        assert windows.scores(questions, [candidate]) == {"exact match": score, "F1": score}


def test_the_default_texts():
    topics, counts = np.unique([topic for _, topic in fortunes.by_topic()], return_counts=True)
    assert len(topics) == 4 and min(counts) == max(counts) > 150
    questions = fortunes.questions()
    assert len(questions) > 100
    assert all(q.passage.startswith(q.answers[0], q.start) for q in questions)
