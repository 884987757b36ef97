"""Convert the values of `--random-slopes` to the estimators' setting `random_slopes`."""

from collections.abc import Sequence

from bayes_mmtr.data.dataset import ColumnRoles

SETTINGS_BY_KEYWORD: dict[str, bool | str] = {"none": False, "auto": "auto"}


def parse_random_slopes(values: Sequence[str], roles: ColumnRoles) -> dict[str, list[str]] | bool | str:
    """Parse `none`, `auto` or FACTOR=NAMES items. The estimator validates the factors and the names.

    The name of the groups' column is an alias of "groups". An exact covariate name takes precedence over commas.
    """
    if len(values) == 1 and values[0] in SETTINGS_BY_KEYWORD:
        return SETTINGS_BY_KEYWORD[values[0]]
    setting: dict[str, list[str]] = {}
    for value in values:
        factor, _, text = value.partition("=")
        names = [text] if text in roles.covariates else [name.strip() for name in text.split(",")]
        if not factor or not all(names):
            raise ValueError(
                f"--random-slopes takes FACTOR=NAMES, such as groups=dose,X item=X, or else none or auto alone, "
                f"not {value!r}."
            )
        setting.setdefault("groups" if factor == roles.groups else factor, []).extend(names)
    return setting
