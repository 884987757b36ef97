"""Define the command-line options and help texts, without importing the numerical libraries.

An option for `files.read` or for an estimator is named after its keyword argument. It is absent from the namespace
unless it was given, so the library's defaults apply.
"""

from argparse import SUPPRESS, ArgumentParser, ArgumentTypeError, BooleanOptionalAction, RawDescriptionHelpFormatter
from importlib.metadata import version
from pathlib import Path
from typing import Any

_DATA_HELP = "a table (.csv, .tsv, .xlsx, .parquet) or a file of arrays (.npz, .nc)"

_FIT_EXAMPLES = """\
examples:
  a wide table, with a line per visit and columns such as Fz_alpha:
    bayes-mmtr fit study.csv --y score --groups subject --covariates age sex -o fit.nc
  a long table, with a line per matrix entry:
    bayes-mmtr fit long.csv --y score --groups subject --row visit --axes channel band --value power
  random slopes of dose by subject and of X by item, and a time effect that all subjects share:
    bayes-mmtr fit study.csv --y score --groups subject --covariates dose --clusters item --time day \\
      --random-slopes groups=dose item=X --time-effect
  arrays named X, y and groups, and the full posterior:
    bayes-mmtr fit study.npz --method bayes -o posterior.nc"""

_PREDICT_EXAMPLES = """\
The saved fit stores its column options, so they are needed only for a file with a different layout.
If the fit has serial correlation or a time effect, the rows' time column makes the predictions forecasts.

examples:
  bayes-mmtr predict fit.nc new.csv
  bayes-mmtr predict fit.nc new.csv --history first-visits.csv --level 0.9 -o predictions.xlsx"""

_TABLES_EXAMPLES = """\
examples:
  bayes-mmtr tables fit.nc --table regions --by channel
  bayes-mmtr tables fit.nc --table contrast --sum channel=Pz,Cz ms=250:400
  bayes-mmtr tables fit.nc --table groups -o subjects.xlsx
  every table but a contrast, as paper-regions.xlsx, paper-checks.xlsx and so on:
    bayes-mmtr tables fit.nc -o paper.xlsx"""

TABLE_NAMES = ("regions", "coefficients", "groups", "loadings", "scores", "variances", "checks", "contrast")


def build_parser() -> ArgumentParser:
    parser = ArgumentParser(
        prog="bayes-mmtr",
        description="Mixed model trace regression: repeated measurements with a matrix of covariates in each row.",
        epilog="Exit codes: 0 success, 1 failure, 2 invalid input or usage, 130 interrupted.",
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {version('bayes-mmtr')}")
    commands = parser.add_subparsers(dest="command", required=True, title="commands")

    def add_command(name: str, summary: str, examples: str | None = None) -> ArgumentParser:
        subparser = commands.add_parser(
            name,
            help=summary,
            description=f"{summary[0].upper()}{summary[1:]}.",
            epilog=examples,
            formatter_class=RawDescriptionHelpFormatter,
            argument_default=SUPPRESS,
        )
        subparser.add_argument("-q", "--quiet", action="store_true", default=False, help="show no progress bars")
        return subparser

    fit = add_command("fit", "fit a model to a file, print its summary and save it", _FIT_EXAMPLES)
    fit.usage = "%(prog)s DATA [options]"
    fit.add_argument("data", type=Path, metavar="DATA", help=_DATA_HELP)
    _add_output_option(fit, "the output file (default: fit.nc; an existing one is kept as a backup)")
    fit.add_argument("--include-data", action="store_true", default=False, help="save the training data too")
    _add_column_options(fit)
    _add_format_options(fit)
    _add_model_options(fit)

    predict = add_command("predict", "predict new rows from a saved fit, with intervals", _PREDICT_EXAMPLES)
    predict.usage = "%(prog)s FIT DATA [options]"
    predict.add_argument("fit", type=Path, metavar="FIT", help="a saved fit")
    predict.add_argument("data", type=Path, metavar="DATA", help=_DATA_HELP)
    _add_output_option(predict, "a .csv, .tsv, .xlsx or .parquet file (default: CSV on standard output)")
    _add_level_option(predict)
    predict.add_argument(
        "--of",
        choices=["observation", "mean"],
        default="observation",
        help="observation: prediction intervals (default); mean: intervals for the conditional mean",
    )
    effects = predict.add_mutually_exclusive_group()
    effects.add_argument(
        "--history",
        type=Path,
        default=None,
        metavar="FILE",
        help="observations, with y, that the fit has not seen; they update the effects of new and known groups",
    )
    effects.add_argument(
        "--population",
        action="store_true",
        default=False,
        help="predict at the population level; needs no group labels or times",
    )
    _add_column_options(predict)
    _add_format_options(predict)

    report = add_command("report", "write a saved fit's summary and plots as one HTML page")
    report.add_argument("fit", type=Path, metavar="FIT", help="a saved fit")
    _add_output_option(report, "the page to write (default: FIT with the suffix .html)")

    tables = add_command(
        "tables", "write a saved fit's regions, groups, components, variances or checks as tables", _TABLES_EXAMPLES
    )
    tables.add_argument("fit", type=Path, metavar="FIT", help="a saved fit")
    _add_output_option(tables, "a .csv, .tsv, .xlsx or .parquet file (default: CSV, on standard output for one table)")
    tables.add_argument(
        "--table", choices=TABLE_NAMES, default=None, help="the table to write (default: all, a file each)"
    )
    tables.add_argument(
        "--by", nargs="+", default=None, metavar="AXIS", help="the regions' axes (default: all of B, then each axis)"
    )
    tables.add_argument(
        "--sum", nargs="+", default=None, metavar="AXIS=LABELS", help="a contrast: labels with commas, or FROM:TO"
    )
    _add_level_option(tables)

    demo = add_command("demo", "fit New York's flight delays by both methods, with summaries and plots")
    demo.add_argument(
        "-o", "--out", type=Path, default=Path("demo"), metavar="DIR", help="the output directory (default: demo)"
    )
    return parser


def probability(text: str) -> float:
    """Parse a number in (0, 1). argparse prints this function's name in its "invalid value" message."""
    if not 0 < float(text) < 1:
        raise ArgumentTypeError(f"must lie between 0 and 1, such as 0.95, not {text}")
    return float(text)


def _add_level_option(parser: ArgumentParser) -> None:
    parser.add_argument("--level", type=probability, default=0.95, help="the interval level (default: 0.95)")


def _add_output_option(parser: ArgumentParser, help: str) -> None:
    parser.add_argument("-o", "--out", "--output", type=Path, default=None, metavar="FILE", help=help)


def _add_column_options(parser: ArgumentParser) -> None:
    add_argument = parser.add_argument_group("columns (or arrays)").add_argument
    list_options: dict[str, Any] = {"nargs": "+", "action": "extend", "metavar": "NAME"}
    add_argument("--y", metavar="NAME", help="the response (default: y)")
    add_argument("--groups", metavar="NAME", help="the group labels (default: groups or group)")
    add_argument(
        "--x",
        **list_options,
        help="X's columns, or patterns such as 'Fz_*' (default: all others with _ in their names)",
    )
    add_argument("--z", **list_options, help="the entries that have random slopes (default: X)")
    add_argument("--covariates", **list_options, help="unpenalised covariates; a text column is categorical")
    add_argument("--categorical", **list_options, help="categorical covariates that are coded as numbers")
    add_argument(
        "--clusters",
        **list_options,
        help="additional grouping factors, crossed or nested, such as the stimulus or the site",
    )
    add_argument("--time", metavar="NAME", help="numbers or dates, for serial correlation, a time effect and forecasts")
    add_argument("--offset", metavar="NAME", help="added to the linear predictor, such as the log of a population")
    add_argument("--trials", metavar="NAME", help="the number of trials, where y counts the successes")
    add_argument("--weights", metavar="NAME", help="each row's weight, which divides its residual variance")
    add_argument("--ignore", **list_options, help="columns to exclude from X")
    add_argument("--split", metavar="TEXT", help="the delimiter between labels in a name such as Fz_alpha (default: _)")
    add_argument(
        "--axes", **list_options, help="names for X's axes; in a long table, the columns that contain their labels"
    )
    add_argument("--value", metavar="NAME", help="the column of X's values; selects the long format")
    add_argument(
        "--row", **list_options, help="columns that identify a row within a group, such as visit; copied to predictions"
    )


def _add_format_options(parser: ArgumentParser) -> None:
    add_argument = parser.add_argument_group("file format").add_argument
    add_argument(
        "--separator", metavar="CHAR", help="the field separator (default: , ; tab or |, inferred from the header)"
    )
    add_argument("--decimal", metavar="CHAR", help="the decimal mark, . or , (default: inferred from the numbers)")
    add_argument("--encoding", help="such as cp1252 or utf-16 (default: UTF-8)")
    add_argument("--skip-lines", type=int, metavar="N", help="lines to skip before searching for the header")
    add_argument("--sheet", metavar="NAME", help="a workbook's sheet (default: the first with the named columns)")


def _add_model_options(parser: ArgumentParser) -> None:
    add_argument = parser.add_argument_group("model").add_argument
    add_argument(
        "--method",
        choices=["map", "bayes", "paper"],
        default="map",
        help="map: the penalised estimate, tuned automatically (default); bayes: the full posterior; "
        "paper: the published algorithm, with no intercepts or scaling",
    )
    add_argument(
        "--family",
        choices=["auto", "normal", "student", "binomial", "poisson", "negative-binomial"],
        help="the response family (default: selected automatically)",
    )
    add_argument(
        "--shared-matrix",
        action=BooleanOptionalAction,
        help="add a random effect shared by rows with identical X (default: by approximate marginal likelihood)",
    )
    add_argument(
        "--serial",
        action=BooleanOptionalAction,
        help="fit AR(1) correlation within groups (default: by approximate marginal likelihood, or --time)",
    )
    add_argument(
        "--white-noise",
        action=BooleanOptionalAction,
        help="add independent noise to the AR(1) process of a normal or Student t response "
        "(default: by approximate marginal likelihood)",
    )
    add_argument(
        "--time-effect",
        action=BooleanOptionalAction,
        help="add an AR(1) effect that all groups share, over --time or a --clusters column of dates "
        "(default: by approximate marginal likelihood)",
    )
    add_argument(
        "--row-effect",
        action=BooleanOptionalAction,
        help="add a random effect per row, as for overdispersed --trials (default: by approximate marginal likelihood)",
    )
    add_argument(
        "--random-slopes",
        nargs="+",
        action="extend",
        metavar="FACTOR=NAMES",
        help="random slopes of covariates or X, by groups or a --clusters column, such as groups=dose,X item=X; "
        "or none (default: auto, by approximate marginal likelihood)",
    )
    add_argument(
        "--group-noise",
        action=BooleanOptionalAction,
        help="fit group-specific residual variances (default: by approximate marginal likelihood)",
    )
    add_argument(
        "--diffuse-slopes",
        action=BooleanOptionalAction,
        help="add isotropic random slopes (default: by approximate marginal likelihood)",
    )
    add_argument(
        "--max-rank",
        type=int,
        nargs="+",
        metavar="N",
        help="maximum rank, overall or per axis; 0 means no random slopes",
    )
    add_argument("--intercept", action=BooleanOptionalAction, help="fit an intercept (default: yes)")
    add_argument(
        "--random-intercept", action=BooleanOptionalAction, help="fit a random intercept per group (default: yes)"
    )
    add_argument("--standardize", action=BooleanOptionalAction, help="make the fit independent of units (default: yes)")
    add_argument("--random-state", type=int, metavar="N", help="the seed (default: 0)")
    add_argument("--n-jobs", type=int, metavar="N", help="the number of threads (default: all cores)")

    add_argument = parser.add_argument_group("with --method map or paper").add_argument
    add_argument(
        "--lambda-b", type=float, nargs="+", metavar="λ", help="B's penalty, or a grid of them (default: tuned)"
    )
    add_argument("--lambda-l", type=float, nargs="+", metavar="λ", help="the rank penalty, or a grid (default: tuned)")
    add_argument(
        "--penalty",
        choices=["auto", "lasso", "ridge"],
        help="lasso for a sparse B, ridge for a dense B (default: by approximate marginal likelihood)",
    )
    add_argument(
        "--criterion", choices=["ebic", "cv"], help="tune by EBIC (default) or by cross-validation over groups"
    )

    add_argument = parser.add_argument_group("with --method bayes").add_argument
    add_argument("--prior", choices=["laplace", "spike-slab"], help="the prior on B (default: laplace)")
    add_argument("--chains", type=int, metavar="N", help="the number of chains (default: 4)")
    add_argument("--warmup", type=int, metavar="N", help="warm-up iterations of each chain")
    add_argument("--draws", type=int, metavar="N", help="draws from each chain (default: until convergence)")
