"""datasets 4.8 decodes a JSON column with pandas' parser, which rounds floats and refuses large integers."""

import json
from typing import Any

import datasets


class ExactJson(datasets.Json):
    def decode_example(self, example_data: str, token_per_repo_id: Any = None) -> Any:
        return json.loads(example_data)
