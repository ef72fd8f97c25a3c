"""Operators on strings against ONNX Runtime, and scikit-learn's text pipelines against scikit-learn."""

import numpy as np
import onnxruntime
import pytest
from onnx import parser
from skl2onnx import to_onnx
from skl2onnx.common.data_types import DictionaryType, FloatTensorType, StringTensorType
from sklearn.feature_extraction import DictVectorizer, FeatureHasher
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.utils import murmurhash3_32

from clinfer import ClinferError, InferenceSession
from tests.ops.test_classical import one_node
from tests.support.commands import succeed

RNG = np.random.default_rng(0)
PIECES = [*"ab B_1 ,.-\t\v\né字İΣß", "ab", "  "]
TEXTS = np.array(["".join(RNG.choice(PIECES, size)) for size in RNG.integers(0, 14, 60)], object)
SHAPED = TEXTS.reshape(20, 3)
MICROSOFT, STANDARD = {"domain": "com.microsoft", "version": 1}, {"domain": "", "version": 20}


def assert_as_onnxruntime(model, feeds):
    expected = onnxruntime.InferenceSession(model).run(None, feeds)
    for found, wanted in zip(InferenceSession(model).run(None, feeds), expected, strict=True):
        np.testing.assert_array_equal(found, wanted, strict=True)


@pytest.mark.parametrize(
    "attributes",
    [
        *(
            {"tokenexp": pattern}
            for pattern in (
                "[a-zA-Z0-9_]+",
                r"\b\w\w+\b",
                r"\S+",
                ".",
                "a|ab|[[:digit:]]*",
                r"\p{L}{2,}",
                "a.+",
            )
        ),
        {"tokenexp": "[ab]+", "mincharnum": 2, "mark": 1},
        {"tokenexp": "z", "mark": 1},
        {"separators": [""]},
        {"separators": [" ", "[.]", r"\s+"]},
        {"separators": ["a|ab", ","], "mincharnum": 2, "mark": 1},
    ],
    ids=str,
)
def test_tokenizer(attributes):
    attributes = {"mark": 0, "mincharnum": 1, "pad_value": "#", **MICROSOFT, **attributes}
    assert_as_onnxruntime(*one_node("Tokenizer", SHAPED, **attributes))


@pytest.mark.parametrize(
    ("op", "inputs", "attributes"),
    [
        ("StringNormalizer", [TEXTS], {"case_change_action": "LOWER", "locale": "C", "is_case_sensitive": 1}),
        ("StringNormalizer", [np.array([["A", "a"]], object)], {"stopwords": ["a"], "locale": "C"}),
        ("StringConcat", [SHAPED, TEXTS[:3]], {}),
        ("RegexFullMatch", [SHAPED], {"pattern": "[^a]+"}),
        ("RegexFullMatch", [SHAPED], {"pattern": "(a|b).*"}),
        ("Equal", [SHAPED, SHAPED[4]], {}),
        ("Concat", [SHAPED, SHAPED[::-1].copy()], {"axis": 1}),
        ("Gather", [SHAPED, np.array([2, -1, 0])], {"axis": 1}),
        ("Transpose", [SHAPED], {}),
        ("Where", [np.array([True, False, True]), SHAPED, TEXTS[:1]], {}),
    ],
)
def test_a_standard_operator(op, inputs, attributes):
    assert_as_onnxruntime(*one_node(op, *inputs, **STANDARD, **attributes))


@pytest.mark.parametrize(
    ("action", "locale", "expected"),
    [("LOWER", "", "éiiσσß"), ("UPPER", "de_DE", "ÉİIΣΣß"), ("LOWER", "tr_TR", "éiıσσß")],
)
def test_case_changes_a_letter_at_a_time(action, locale, expected):
    text = np.array(["ÉİIσΣß"], object)
    model, feeds = one_node("StringNormalizer", text, case_change_action=action, locale=locale, **STANDARD)
    assert InferenceSession(model).run(None, feeds)[0].tolist() == [expected]


@pytest.mark.parametrize("delimiter", ["", "a", ", "])
def test_strings_are_split_and_then_read_as_categories(delimiter):
    model = parser.parse_model(f"""<ir_version: 9, opset_import: ["": 20, "ai.onnx.ml": 2]>
        g (string[n] x) => (string[n, m] parts, int64[n] counts, string[n, k] kept) {{
        parts, counts = StringSplit<delimiter="{delimiter}">(x)
        second, unused = StringSplit<delimiter="b", maxsplit=1>(x)
        none = Constant<value_string="">()
        kept = StringConcat(second, none) }}""")
    texts = np.array(["a b", " ab  a, b ", "", "b", "aa, "], object)
    assert_as_onnxruntime(model.SerializeToString(), {"x": texts})


@pytest.mark.parametrize("mode", ["TF", "IDF", "TFIDF"])
def test_n_grams_of_strings(mode):
    grams = ["a", "b", *"ab", *"ca", *"aa", *"abc", *"cca"]
    attributes = {
        "pool_strings": grams,
        "ngram_counts": [0, 2, 8],
        "ngram_indexes": RNG.permutation(7).tolist(),
        "weights": RNG.random(7).tolist(),
    }
    tokens = RNG.choice([*"abcd"], (9, 30)).astype(object)
    lengths = {"min_gram_length": 1 + (mode == "IDF"), "max_gram_length": 3, "max_skip_count": 2}
    model, feeds = one_node("TfIdfVectorizer", tokens, mode=mode, **lengths, **attributes, **STANDARD)
    expected = onnxruntime.InferenceSession(model).run(None, feeds)[0]
    np.testing.assert_allclose(InferenceSession(model).run(None, feeds)[0], expected, 1e-6)


def test_hashes():
    model, feeds = one_node("MurmurHash3", SHAPED, seed=7, **MICROSOFT)
    expected = [murmurhash3_32(text, 7, positive=True) for text in TEXTS]
    assert InferenceSession(model).run(None, feeds)[0].ravel().tolist() == expected
    for numbers in (RNG.integers(-(2**31), 2**31, 9, np.int32), RNG.standard_normal(9)):
        assert_as_onnxruntime(*one_node("MurmurHash3", numbers, positive=0, seed=-3, **MICROSOFT))


@pytest.mark.parametrize(("metric", "order"), [("euclidean", 2), ("manhattan", 1)])
def test_distances_stay_exact_far_from_the_origin(metric, order):
    a, b = (1000 + RNG.standard_normal((rows, 7), np.float32) for rows in (5, 33))
    model, feeds = one_node("CDist", a, b, metric=metric, **MICROSOFT)
    expected = np.linalg.norm(a[:, None] - b.astype(np.float64), order, axis=-1)
    np.testing.assert_allclose(InferenceSession(model).run(None, feeds)[0], expected, 1e-5)


def test_scikit_learns_vectorizers():
    texts = np.array(["The red kite", "a GREY sky, grey kite!", "", "red red sky"], object)
    counter = CountVectorizer(ngram_range=(1, 2), token_pattern=r"\b\w\w+\b").fit(texts[:2])
    hasher = FeatureHasher(4, input_type="string", dtype=np.float32)
    for estimator, given in ((counter, texts), (hasher, texts.reshape(2, 2))):
        model = to_onnx(estimator, initial_types=[("x", StringTensorType([None, *given.shape[1:]]))])
        session = InferenceSession(model.SerializeToString())
        for rows in (given, given[1:]):
            np.testing.assert_array_equal(
                session.run(None, {"x": rows})[0], estimator.transform(rows).toarray()
            )


def test_dictionaries(tmp_path):
    rows = [{"size": 3.5, "city": "Oslo"}, {"age": 2, "city": "Bern", "unseen": 9}]
    vectorizer = DictVectorizer(sparse=False).fit([rows[0], {"age": 1}])
    kind = DictionaryType(StringTensorType([1]), FloatTensorType([1]))
    (path := tmp_path / "m.onnx").write_bytes(
        to_onnx(vectorizer, initial_types=[("x", kind)]).SerializeToString()
    )
    session = InferenceSession(path)
    assert session.get_inputs()[0].type == onnxruntime.InferenceSession(path).get_inputs()[0].type
    for given in (rows[0], rows):
        np.testing.assert_array_equal(session.run(None, {"x": given})[0], vectorizer.transform(given))
    for bad in ({"age": "old"}, {1: 2}, [1, 2, 3]):
        with pytest.raises(ClinferError, match="input 'x'"):
            session.run(None, {"x": bad})
    succeed("verify", path)


def test_the_command_line_feeds_texts_as_strings(tmp_path):
    model, _ = one_node("MurmurHash3", np.array([["a"], ["b"]], object), **MICROSOFT)
    (path := tmp_path / "m.onnx").write_bytes(model)
    succeed("run", path, "--text", "é/x", "--text", "1", "-o", tmp_path / "y.npy")
    assert np.load(tmp_path / "y.npy").tolist() == [[murmurhash3_32(x, positive=True)] for x in ("é/x", "1")]
