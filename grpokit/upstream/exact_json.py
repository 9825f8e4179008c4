"""datasets 4.8 decodes a JSON column with pandas' parser, which rounds floats and refuses large integers."""

import json

import datasets


class ExactJson(datasets.Json):
    """A JSON column type that is decoded by Python's own parser, so that numbers stay exact."""

    def decode_example(self, example_data: str, token_per_repo_id: object = None) -> object:
        return json.loads(example_data)
