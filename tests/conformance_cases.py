"""The figures of tests/conformance/cases.json, as arrays."""

import json
from pathlib import Path

import numpy as np

CASES = {
    case["id"]: case
    for case in json.loads((Path(__file__).parent / "conformance/cases.json").read_text())
}


def array(entry):
    return np.array(entry["data"], entry["dtype"]).reshape(entry["shape"])
