"""Models of scikit-learn against scikit-learn, and single operators against other runtimes."""

import numpy as np
import onnxruntime
import pytest
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator
from skl2onnx import to_onnx
from skl2onnx.common.data_types import FloatTensorType, StringTensorType
from sklearn import ensemble, linear_model, preprocessing, svm
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.naive_bayes import GaussianNB
from sklearn.pipeline import make_pipeline

from clinfer import ClinferError, InferenceSession
from tests.support.commands import succeed
from tests.support.graphs import single, type_code

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
ANIMALS = np.array(["cat", "=dog", "émeu", "ant"])


def samples(count, classes=3, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.standard_normal((count, 5), np.float32)
    return x, ((x[:, 0] + x[:, 1] * x[:, 2] + rng.normal(0, 0.5, count)) // 0.8 % classes).astype(np.int64)


def session_of(estimator, x, **options):
    return InferenceSession(to_onnx(estimator, x[:1]).SerializeToString(), **options)


def assert_classifies(session, feeds, estimator, x):
    labels, chances = session.run(None, feeds)
    assert labels.tolist() == estimator.predict(x).tolist()
    assert list(chances[0]) == estimator.classes_.tolist()
    np.testing.assert_allclose([list(row.values()) for row in chances], estimator.predict_proba(x), atol=3e-5)


@pytest.mark.parametrize("classes", [2, 4])
@pytest.mark.parametrize(
    "estimator",
    [
        ensemble.RandomForestClassifier(15, random_state=0),
        ensemble.GradientBoostingClassifier(n_estimators=9, random_state=0),
        make_pipeline(
            preprocessing.StandardScaler(), preprocessing.Normalizer(), linear_model.LogisticRegression()
        ),
        svm.SVC(probability=True, random_state=0),
        GaussianNB(),
    ],
    ids=lambda estimator: type(estimator).__name__,
)
def test_classifiers(estimator, classes):
    x, y = samples(300, classes)
    session = session_of(estimator.fit(x, ANIMALS[y] if classes == 4 else 7 * y - 2), x)
    for count in (37, 1):
        assert_classifies(session, {"X": (fresh := samples(count, seed=1)[0])}, estimator, fresh)
    assert session.get_outputs()[1].type == f"seq(map({'string' if classes == 4 else 'int64'},tensor(float)))"


@pytest.mark.parametrize(
    "estimator",
    [
        make_pipeline(SimpleImputer(), ensemble.ExtraTreesRegressor(7, random_state=0)),
        make_pipeline(SimpleImputer(), ensemble.GradientBoostingRegressor(n_estimators=9, random_state=0)),
        make_pipeline(SimpleImputer(), linear_model.Ridge()),
        *(
            make_pipeline(SimpleImputer(), svm.SVR(kernel=x, coef0=0.3))
            for x in ("linear", "poly", "sigmoid")
        ),
    ],
)
def test_regressors_with_missing_values(estimator):
    x, y = samples(240)
    x[::7, 1] = np.nan
    (found,) = session_of(estimator.fit(x[:200], y[:200]), x).run(None, {"X": x[200:]})
    np.testing.assert_allclose(found[:, 0], estimator.predict(x[200:]), atol=1e-4)


@pytest.mark.parametrize("classes", [2, 3])
def test_margins_of_an_svm_are_onnx_runtimes(classes):
    x, y = samples(90, classes)
    model = to_onnx(svm.SVC().fit(x, y), x[:1], options={"zipmap": False}).SerializeToString()
    expected = onnxruntime.InferenceSession(model).run(None, {"X": x})
    for found, wanted in zip(InferenceSession(model).run(None, {"X": x}), expected, strict=True):
        np.testing.assert_allclose(found, wanted, atol=1e-5)


def test_fp16_moves_no_threshold():
    x, y = samples(300)
    forest = ensemble.RandomForestRegressor(5, random_state=0).fit(x := 1000 + x, y)
    (found,) = session_of(forest, x, precision="fp16").run(None, {"X": x})
    np.testing.assert_allclose(found[:, 0], forest.predict(x), atol=1e-2)


def test_columns_of_strings_with_an_unknown_one(tmp_path):
    y = samples(120)[1]
    words = np.column_stack([ANIMALS[y], ANIMALS[np.arange(120) % 4]]).astype(object)
    encoders = make_column_transformer(
        (preprocessing.OneHotEncoder(handle_unknown="ignore"), [0]), (preprocessing.OrdinalEncoder(), [1])
    )
    pipeline = make_pipeline(encoders, linear_model.LogisticRegression()).fit(words, ANIMALS[y])
    model = to_onnx(pipeline, initial_types=[("X", StringTensorType([None, 2]))]).SerializeToString()
    words[3, 0] = "unicorn"
    for given in (words, words.astype(str)):  # the second start is from the cache
        assert_classifies(InferenceSession(model, cache_dir=tmp_path), {"X": given}, pipeline, words)


def test_a_vote_picks_a_string_by_its_index():
    x, y = samples(120)
    voters = [("a", linear_model.LogisticRegression()), ("b", GaussianNB())]
    vote = ensemble.VotingClassifier(voters, voting="soft", flatten_transform=False).fit(x, ANIMALS[y])
    model = to_onnx(vote, initial_types=[("X", FloatTensorType([None, 5]))]).SerializeToString()
    assert_classifies(InferenceSession(model), {"X": x}, vote, x)


def one_node(op, *inputs, domain="ai.onnx.ml", version=3, **attributes):
    feeds = {f"x{index}": array for index, array in enumerate(inputs)}
    ports = [helper.make_tensor_value_info(n, type_code(x.dtype), x.shape) for n, x in feeds.items()]
    node = helper.make_node(op, list(feeds), ["y"], domain=domain, **attributes)
    graph = helper.make_graph([node], op, ports, [helper.make_empty_tensor_value_info("y")])
    opsets = [helper.make_opsetid(*pair) for pair in ({"": 18} | {domain: version}).items()]
    return helper.make_model(graph, opset_imports=opsets, ir_version=9).SerializeToString(), feeds


WHOLE = np.random.default_rng(0).integers(-2, 4, (23, 3))
GAPPY = np.where(WHOLE == 3, np.nan, WHOLE).astype(np.float32)
PICTURE = np.random.default_rng(0).standard_normal((2, 3, 6, 7), np.float32)
OLD = {"domain": "", "version": 7}


def stumps(**changes):
    modes = [f"BRANCH_{mode}" for mode in ("LEQ", "LT", "GTE", "GT", "EQ", "NEQ")]
    return {
        "n_targets": 2,
        "base_values": [0.01, 0.02],
        "nodes_treeids": np.repeat(range(6), 3),
        "nodes_nodeids": [0, 1, 2] * 6,
        "nodes_featureids": np.repeat([0, 1, 2] * 2, 3),
        "nodes_values": [1.0] * 18,
        "nodes_modes": [x for mode in modes for x in (mode, "LEAF", "LEAF")],
        "nodes_truenodeids": [1, 0, 0] * 6,
        "nodes_falsenodeids": [2, 0, 0] * 6,
        "nodes_missing_value_tracks_true": np.repeat([0, 1] * 3, 3),
        "target_treeids": np.repeat(range(6), 2),
        "target_nodeids": [1, 2] * 6,
        "target_ids": [0, 1, 1] * 4,
        "target_weights": np.linspace(0.01, 0.13, 12),
    } | changes


@pytest.mark.parametrize(
    ("op", "inputs", "attributes"),
    [
        *(
            ("TreeEnsembleRegressor", [GAPPY], stumps(aggregate_function=x))
            for x in ("AVERAGE", "MIN", "MAX")
        ),
        *(("TreeEnsembleRegressor", [GAPPY], stumps(post_transform=x)) for x in ("PROBIT", "SOFTMAX_ZERO")),
        *(("Normalizer", [WHOLE], {"norm": x}) for x in ("MAX", "L1", "L2")),
        ("Imputer", [WHOLE], {"imputed_value_int64s": [7, 8, 9], "replaced_value_int64": 2}),
        ("OneHotEncoder", [WHOLE], {"cats_int64s": [3, -1, 0]}),
        ("FeatureVectorizer", [WHOLE, 2 * WHOLE], {"inputdimensions": [2, 5]}),
        ("LabelEncoder", [WHOLE], {"keys_int64s": [2, -1, 0], "values_strings": list("abc")}),
        ("LabelEncoder", [GAPPY], {"keys_floats": [1, np.nan, -2], "values_int64s": [4, 5, 6], "version": 4}),
        (
            "CategoryMapper",
            [WHOLE],
            {"cats_int64s": [2, 0], "cats_strings": list("ab"), "default_string": "?"},
        ),
        ("Affine", [PICTURE], {"alpha": 2.5, "beta": -1.0, **OLD}),
        ("ImageScaler", [PICTURE], {"scale": 0.5, "bias": [1.0, 2.0, 3.0], **OLD}),
        ("Crop", [PICTURE], {"border": [1, 2, 3, 0], **OLD}),
        ("Crop", [PICTURE], {"border": [1, 2, 0, 0], "scale": [3, 4], **OLD}),
    ],
)
def test_operators(op, inputs, attributes):
    model, feeds = one_node(op, *inputs, **attributes)
    (found,), (wanted,) = (
        kind(model).run(None, feeds) for kind in (InferenceSession, onnxruntime.InferenceSession)
    )
    assert (found.shape, found.dtype) == (wanted.shape, wanted.dtype)
    assert found.tolist() == wanted.tolist() or np.allclose(found, wanted, atol=1e-4)


def test_the_newest_ensemble_with_sets():
    def tensor(values, dtype=np.float32):
        return numpy_helper.from_array(np.array(values, dtype))

    model, feeds = one_node(
        "TreeEnsemble",
        GAPPY,
        version=5,
        n_targets=2,
        tree_roots=[0],
        nodes_featureids=[0, 1, 2],
        nodes_modes=tensor([0, 6, 6], np.uint8),
        nodes_splits=tensor([0, 0, 0]),
        membership_values=tensor([1, -2, 2, np.nan, -1, np.nan]),
        nodes_truenodeids=[1, 0, 2],
        nodes_trueleafs=[0, 1, 1],
        nodes_falsenodeids=[2, 1, 3],
        nodes_falseleafs=[0, 1, 1],
        leaf_targetids=[0, 1, 0, 1],
        leaf_weights=tensor([1, 2, 3, 4]),
    )
    np.testing.assert_array_equal(
        InferenceSession(model).run(None, feeds), ReferenceEvaluator(model).run(None, feeds)
    )


@pytest.mark.parametrize(
    ("op", "attributes", "words"),
    [
        ("TreeEnsembleRegressor", stumps(nodes_truenodeids=[0] * 18), "cycle"),
        ("TreeEnsembleRegressor", stumps(nodes_truenodeids=[5] * 18), "node that it lacks"),
        ("TreeEnsembleRegressor", stumps(nodes_featureids=[3] * 18), "beyond the 3"),
        ("LinearRegressor", {"coefficients": [1.0, 2.0]}, "2 weights"),
        ("OneHotEncoder", {"cats_int64s": [0, 1], "zeros": 0}, "no known category"),
        ("OneHotEncoder", {"cats_strings": ["a"]}, "takes strings"),
    ],
)
def test_faults_are_named(op, attributes, words):
    model, feeds = one_node(op, WHOLE.astype(np.float32), **attributes)
    with pytest.raises(ClinferError, match=words):
        InferenceSession(model).run(None, feeds)


def test_the_command_line_names_the_classes_and_verifies(tmp_path):
    x, y = samples(90)
    forest = ensemble.RandomForestClassifier(5, random_state=0).fit(x, ANIMALS[y])
    (model := tmp_path / "m.onnx").write_bytes(to_onnx(forest, x[:1]).SerializeToString())
    row = "-i", f"X={x[:1].tolist()}"
    assert (
        f"({forest.predict(x[:1])[0]})"
        in succeed("run", model, *row, "--top", 1, "-o", tmp_path / "y.npz").out
    )
    assert np.load(tmp_path / "y.npz")["output_label"].tolist() == forest.predict(x[:1]).tolist()
    for line in (
        ["verify"],
        ["verify", "--expect", tmp_path / "y.npz"],
        ["bench", "--runs", 3, "--against", "onnxruntime"],
    ):
        succeed(*line, model, *row)
    assert "TreeEnsembleClassifier" in succeed("inspect", model).out


@pytest.mark.parametrize(("classes", "trees"), [(2, 20), (3, 30), (5, 70)])
def test_a_forests_tied_votes_go_to_the_first_class(classes, trees):
    x, fresh = samples(200)[0], samples(2000, seed=1)[0]
    y = np.random.default_rng(2).integers(0, classes, len(x))
    forest = ensemble.RandomForestClassifier(trees, random_state=0).fit(x, y)
    chances = np.sort(forest.predict_proba(fresh))
    assert (chances[:, -1] == chances[:, -2]).sum() > 20
    np.testing.assert_array_equal(session_of(forest, x).run(None, {"X": fresh})[0], forest.predict(fresh))


def test_scores_a_last_bit_apart_are_no_tie():
    half, leaf = (
        np.float32(0.5),
        {f"nodes_{x}ids": [0] for x in ("tree", "node", "feature", "truenode", "falsenode")},
    )
    votes = {"class_treeids": [0] * 3, "class_nodeids": [0] * 3, "class_ids": [0, 1, 2]}
    net = single(
        "TreeEnsembleClassifier",
        np.zeros((1, 1), np.float32),
        domain="ai.onnx.ml",
        outputs=2,
        classlabels_int64s=[0, 1, 2],
        nodes_modes=["LEAF"],
        nodes_values=[0.0],
        class_weights=[0.5, float(np.nextafter(half, 2 * half)), 0.0],
        **leaf | votes,
    )
    assert net.run_numpy()[0].tolist() == net.run_onnxruntime()[0].tolist() == [1]
