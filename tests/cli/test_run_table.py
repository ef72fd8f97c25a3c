import csv
import io
import json
import tracemalloc

import numpy as np
import pytest
from skl2onnx import to_onnx
from skl2onnx.common.data_types import DictionaryType, FloatTensorType, Int64TensorType, StringTensorType
from sklearn.compose import make_column_transformer
from sklearn.feature_extraction import DictVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

from clinfer.errors import InputError
from clinfer.files.tables.layout import TableOptions
from clinfer.files.tables.reading import Expectations, TableReader
from clinfer.files.text_files import open_text
from clinfer.ir.graph import Port
from tests.support.commands import assert_refused, clinfer, save_model, succeed

STRING, FLOAT, WHOLE = map(np.dtype, (object, np.float32, np.int64))
NAMED = [Port("city", STRING, (None, 1)), Port("age", WHOLE, (None,)), Port("net_pay__k_", FLOAT, (None, 1))]
MATRIX, TEXT = [Port("X", FLOAT, (None, 2))], [Port("input", STRING, (None,))]
KNOWN = Expectations({"city": ["Zürich", " Oslo"]})
CLEAN = "city,age,net pay (k)\nZürich,34,1234.5\nOslo,61,-0.25\nOslo,5,7\n"


def read(tmp_path, content, ports, expected=KNOWN, **options):
    (path := tmp_path / "t.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    with open_text(path) as file:
        blocks = list(TableReader(file, ports, TableOptions(**options), expected).blocks(2))
    return [np.concatenate([block.feeds[port.name] for block in blocks]).tolist() for port in ports]


@pytest.mark.parametrize(
    "content",
    [
        *(CLEAN.encode(encoding) for encoding in ("utf-8", "utf-8-sig", "utf-16", "cp1252")),
        *(CLEAN.replace(",", separator) for separator in (";", "\t", "|", ", ")),
        *(CLEAN.replace("\n", end) for end in ("\r\n", "\r", "\r\r\n", ",\n,,,\n")),
        CLEAN.upper(),
        CLEAN.replace("ü", "u\u0308").replace("34,", " 34.0 ,").replace("-", "−"),
        CLEAN.replace(",", ";").replace("1234.5", "1.234,5").replace("0.25", "0,25"),
        CLEAN.replace("1234.5", '"1,234.5"'),
        f"Pay by city, 2026\n\nAge,all\n{CLEAN}Total,100,\n",
        f"sep=;\n{CLEAN.replace(',', ';')}",
        'Net Pay (k),id,AGE,city\n1234.5,"a\nb",34,Zürich\n-.25,,61,Oslo\n7e0,,5,Oslo',
    ],
)
def test_a_table_as_users_save_it_gives_the_clean_ones_inputs(tmp_path, content):
    expected = [[["Zürich"], [" Oslo"], [" Oslo"]], [34, 61, 5], [[1234.5], [-0.25], [7]]]
    assert read(tmp_path, content, NAMED) == expected


@pytest.mark.parametrize(
    ("content", "options"),
    [
        ("1.5,2\n3,4\n", {}),
        ("a,b\n1.5,2\n3,4\n", {}),
        ("Title\n\na;b\n1,5;2\n3;4\n", {}),
        ("# a b\n1.5e0  2\n3  4\n", {}),
        (",0,1\n0,1.5,2\n1,3,4\n", {}),
        ("x_1,x_0\n2,1.5\n4,3\n", {}),
        ("0,1\n1.5,2\n3,4\n", {"has_header": True}),
        ("a;b\n1,500;2\n3;4\n", {"decimal": ","}),
        ("b,label,a\n2,x,1.5\n4,y,3\n", {"columns": ["A", "b"]}),
    ],
)
def test_a_matrix_takes_the_columns_in_order(tmp_path, content, options):
    assert read(tmp_path, content, MATRIX, **options) == [[[1.5, 2], [3, 4]]]


@pytest.mark.parametrize(
    ("above", "options"),
    [("review\n", {}), ("# Exported\nreview\n", {}), ("Title\nInput\n", {}), ("", {"has_header": False})],
)
def test_one_column_of_texts(tmp_path, above, options):
    assert read(tmp_path, above + '"a, b"\nc; d\n\ntotal\n', TEXT, **options) == [["a, b", "c; d", "total"]]


@pytest.mark.parametrize(
    ("content", "ports", "words"),
    [
        (CLEAN.replace("61", "61.5"), NAMED, r"row 3, column 2 \(age\): '61.5' is no whole number"),
        (CLEAN.replace("61", str(2**63)), NAMED, "row 3, column 2"),
        (CLEAN.replace(",7", ","), NAMED, "row 4, column 3 .* missing value"),
        (CLEAN.replace(",7", ",1e39"), NAMED, "row 4, column 3 .* too large"),
        (CLEAN.replace(",7", ",1_0"), NAMED, "row 4, column 3 .* not a number"),
        (CLEAN.replace(",7", ",7,5"), NAMED, "row 4, column 4: the row has 4 cells"),
        (CLEAN.replace(",5,7", ",7"), NAMED, "row 4, column 3 .* has 2 cells"),
        (CLEAN.replace("Oslo,61", '"Oslo,61'), NAMED, "row 3: a cell's quote"),
        (CLEAN.replace("age", "years"), NAMED, "no column 'age'; its columns are 'city', 'years'"),
        (CLEAN.replace("(k)", "(k),age"), NAMED, "row 1: columns 2 and 4 are both 'age'"),
        (CLEAN.partition("\n")[0], NAMED, "no rows of data"),
        ("", NAMED, "no rows"),
        ("a;b\n1,500;2\n", MATRIX, "row 2, column 1 .* --decimal"),
        ("a;b\n1,5;2\n2.5;3\n", MATRIX, "row 3, column 1 .* --decimal"),
        ("a,b\nx,y\n1,2\n", MATRIX, "row 2, column 1"),
        ("oops,2\n1,2\n", MATRIX, "row 1, column 1"),
        ("1\n1,2\n3,4\n", MATRIX, "row 1, column 2"),
        ("0,1\n1,2\n", MATRIX, "row 1: .* --header"),
        ("a,b,c\n1,2,3\n", MATRIX, "takes 2 columns.* --columns"),
        ("Title\n\nreview\na\n", TEXT, "row 1, column 1: .* title"),
    ],
)
def test_what_is_wrong_or_ambiguous_is_named(tmp_path, content, ports, words):
    with pytest.raises(InputError, match=words):
        read(tmp_path, content, ports)


def test_gaps_reach_a_model_that_has_a_rule_for_them(tmp_path):
    found = read(tmp_path, "1,\nNA,2\n", MATRIX, Expectations(take_gaps={"X"}))
    np.testing.assert_array_equal(found, [[[1, np.nan], [np.nan, 2]]])


def rows_of(text):
    return list(csv.reader(io.StringIO(text)))


def test_a_classifier_from_file_to_file(tmp_path):
    rng, labels = np.random.default_rng(0), np.array(["=1+1", 'a "b", c', "\x1b[0m"])
    x = np.array([rng.choice(["Bern", "Oslo"], 40), rng.integers(0, 9, 40).tolist()], object).T
    columns = make_column_transformer((OneHotEncoder(), [0]), ("passthrough", [1]))
    pipeline = make_pipeline(columns, LogisticRegression()).fit(x, labels[x[:, 1].astype(int) // 3])
    types = [("city", StringTensorType([None, 1])), ("n", Int64TensorType([None, 1]))]
    (model := tmp_path / "m.onnx").write_bytes(to_onnx(pipeline, initial_types=types).SerializeToString())
    (table := tmp_path / "t.csv").write_text("N,City\n" + "".join(f"{n},{city}\n" for city, n in x))
    run, output = ("run", model, table, "--batch", 16), tmp_path / "out.csv"

    assert json.loads(succeed(*run, "-o", output, "--json").out)["rows"] == 40
    header, *rows = rows_of(output.read_text())
    assert header == ["output_label", *(f"output_probability_{name}" for name in pipeline.classes_)]
    assert [row[0] for row in rows] == [name.replace("=", "'=") for name in pipeline.predict(x)]
    np.testing.assert_allclose(np.float32([row[1:] for row in rows]), pipeline.predict_proba(x), atol=1e-5)
    succeed(*run, "-o", tmp_path / "out.npy")
    assert np.load(tmp_path / "out.npy").tolist() == pipeline.predict(x).tolist()
    succeed(*run, "-o", tmp_path / "out.npz")
    assert np.load(tmp_path / "out.npz")["output_probability"].shape == (40, 3)
    printed = succeed(*run, "--top", 1).out
    assert "\x1b" not in printed and rows_of(printed)[0] == ["class_1", "label_1", "score_1"]
    assert [int(row[0]) for row in rows_of(printed)[1:]] == pipeline.predict_proba(x).argmax(1).tolist()

    earlier = output.read_bytes()
    table.write_text(table.read_text() + "1,Rome\n2,Oslo\n")
    assert_refused(clinfer(*run, "-o", output), "row 42, column 2 (City), 'Rome'", "no known category")
    assert output.read_bytes() == earlier and not list(tmp_path.glob(".clinfer*"))
    assert_refused(clinfer(*run, "-o", table), "would overwrite")


def test_a_dictionary_takes_its_keys_from_the_columns(tmp_path):
    vectorizer = DictVectorizer(sparse=False).fit(rows := [{"size": 3.5, "city": "Oslo"}, {"city": "Bern"}])
    kind = DictionaryType(StringTensorType([1]), FloatTensorType([1]))
    model = to_onnx(vectorizer, initial_types=[("x", kind)]).SerializeToString()
    (tmp_path / "m.onnx").write_bytes(model)
    (tmp_path / "t.csv").write_text("Size,city\n3.5,Oslo\n,bern\n")
    found = rows_of(succeed("run", tmp_path / "m.onnx", tmp_path / "t.csv").out)[1:]
    np.testing.assert_array_equal(np.float32(found), vectorizer.transform(rows))


def test_a_fixed_batch_is_filled_up_and_rows_must_stay_rows(tmp_path):
    (table := tmp_path / "t.csv").write_text("1,2\n3,4\n5,6\n")
    port = (np.float32, [2, 2])
    model = save_model(tmp_path / "m.onnx", [("Identity", ["x"], "y")], {"x": port}, {"y": port})
    assert succeed("run", model, table).out == '"y_0","y_1"\n1.0,2.0\n3.0,4.0\n5.0,6.0\n'
    save_model(model, [("Flatten", ["x"], "y", {"axis": 0})], {"x": port}, {"y": (np.float32, [1, 4])})
    assert_refused(clinfer("run", model, table), "a row for each row")


def test_memory_does_not_grow_with_the_rows(tmp_path):
    def peak(count):
        (path := tmp_path / "t.csv").write_text("1.5,2\n" * count)
        tracemalloc.start()
        with open_text(path) as file:
            blocks = TableReader(file, MATRIX, TableOptions(), KNOWN).blocks(100)
            assert sum(len(block.rows) for block in blocks) == count
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    assert peak(20_000) < 1.1 * peak(2_000)
