import re

import onnx
import pytest

from clinfer import ClinferError, InferenceSession
from clinfer.loader import LATEST_OPSET
from generators.operator_table import PAGE, lone_node, page, table

pytestmark = pytest.mark.skipif(
    onnx.defs.onnx_opset_version() != LATEST_OPSET, reason="this onnx lists other operators"
)


def listed():
    """Each operator's place, by its domain and name."""
    rows = re.findall(r"^\| (\S+\.\S+) \| (.*) \| (.*) \|$", table(), re.M)
    return {(domain, name.split()[0]): place for domain, place, names in rows for name in names.split(", ")}


def test_the_table_is_current():
    assert PAGE.read_text(encoding="utf-8") == page(), "run `make operator-table`"


def test_what_the_loader_spells_in_other_operators_is_supported():
    places = listed()
    assert places["ai.onnx.ml", "CategoryMapper"] == places["ai.onnx.ml", "LabelEncoder"]
    assert places["ai.onnx.preview", "FlexAttention"] == places["ai.onnx", "MatMul"]


def test_a_session_refuses_all_that_is_listed_as_unsupported():
    refused = [key for key, place in listed().items() if "Not supported" in place]
    assert refused
    for domain, op in refused:
        schema = onnx.defs.get_schema(op, domain="" if domain == "ai.onnx" else domain)
        with pytest.raises(ClinferError, match=f"does not support: .*{op}"):
            InferenceSession(lone_node(schema).SerializeToString())


def test_no_name_is_clinfers_own():
    """These four have no schema in onnx, but ONNX Runtime reads them from files."""
    schemas = {(schema.domain or "ai.onnx", schema.name) for schema in onnx.defs.get_all_schemas()}
    others = {op for domain, op in listed().keys() - schemas if domain != "com.microsoft"}
    assert others == {"Affine", "Crop", "ImageScaler", "SimplifiedLayerNormalization"}
