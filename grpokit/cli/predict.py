"""Write the rows of FILE with `prediction` and `completion` added, and `confidence` for labels.
The rows need no answer. After a stop, the same command continues.
"""

from grpokit.cli.project import add_run_argument
from grpokit.config.command_line import Parser
from grpokit.prediction.predict_file import predict


def main(arguments: list[str]) -> None:
    parser = Parser("predict", __doc__)
    add_run_argument(parser)
    parser.add_argument("file", metavar="FILE", help="rows in any form that training reads")
    parser.add_argument("--out", metavar="OUT", required=True, help="a .csv, .jsonl or .parquet file")
    parser.add_argument("--overwrite", action="store_true", help="replace OUT")
    parser.add_argument("--skip_bad_rows", action="store_true", help="give a bad row no prediction, and go on")
    parser.add_argument("--question_column", metavar="NAMES", help="where FILE names them otherwise than the run did")
    parser.add_argument("--encoding", metavar="NAME", help="that of a FILE which is not UTF-8, such as cp1252")
    predict(**vars(parser.parse_args(arguments)))
