import onnx
import pytest

from clinfer.loader import LATEST_OPSET
from generators.operator_table import PAGE, page


@pytest.mark.skipif(onnx.defs.onnx_opset_version() != LATEST_OPSET, reason="this onnx lists other operators")
def test_the_table_is_current():
    assert PAGE.read_text(encoding="utf-8") == page(), "run `make operator-table`"
