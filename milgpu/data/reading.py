"""`read`: hands a source to its format's module, adds the tables of labels and splits, and checks the whole."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from milgpu.core.dataset import Dataset
from milgpu.core.labels import as_number
from milgpu.core.schema import find_name
from milgpu.core.targets import target_kind
from milgpu.data.assembly import warn_of_unknown_class
from milgpu.data.cohorts.cohort import with_tables
from milgpu.data.cohorts.group_bags import merge_groups
from milgpu.data.cohorts.patients import infer_patient_groups, join_related_groups
from milgpu.data.formats import anndata, classic, delimited, parquet, variables, xlsx
from milgpu.data.leaks import check_covariates, without_label_copies
from milgpu.data.opening import errors_named, table_format
from milgpu.data.options import DIALECT, ROLES, Options
from milgpu.data.public.download import sources
from milgpu.data.reviews import with_reviews
from milgpu.data.slides.reader import read_slides
from milgpu.data.tables.reader import read_table
from milgpu.data.tables.source import users_source
from milgpu.runtime.errors import InputError, listed
from milgpu.runtime.files import existing_file

_OF_ONE_SLIDE = (".h5", ".hdf5", ".h5ad", ".pt")  # of these, only AnnData's may hold many bags
# A format takes one of these options only if it says so.
_FORMAT_OPTIONS = ("features", "names", "label_options", "skip_empty", "cache_mb", "copy_to", *DIALECT)
_OF_COLUMNS = ("bounds", "ignore", "categorical", "dates", "missing", "skip_unlabelled")


class Format(NamedTuple):
    """A kind of source: its reader, which of `_FORMAT_OPTIONS` it takes, and which other options it refuses."""

    read: Callable[[Any, Options], Dataset]
    takes: tuple[str, ...]
    refuses: tuple[str, ...] = ()


FORMATS = {
    "csv": Format(delimited.read, delimited.OPTIONS),
    "xlsx": Format(xlsx.read, xlsx.OPTIONS),
    "parquet": Format(parquet.read, parquet.OPTIONS),
    "arff": Format(classic.read_arff, ("encoding",)),
    "c45": Format(classic.read_c45, ("names", "encoding")),
    "mill": Format(classic.read_mill, ("encoding",), (*_OF_COLUMNS, *ROLES, "instance_id", "coords")),
    "uci_mi": Format(classic.read_uci_mi, ("encoding",)),
    "mat": Format(variables.read_mat, ("features",), _OF_COLUMNS),
    "npz": Format(variables.read_npz, ("features",), _OF_COLUMNS),
    "anndata": Format(anndata.read, ("features",)),
    "slides": Format(
        read_slides,
        ("features", "skip_empty", "cache_mb", "copy_to", "decimal"),
        ("impute", "dates", "dtype", "instance_id"),
    ),
    "frame": Format(lambda table, options: read_table(users_source(table), options), ("decimal",)),
}


def read(path: Any, **options: Any) -> Dataset:
    """Read bags from a data frame, a table (CSV, xlsx, Parquet), ARFF, C4.5, MILL, `uci-mi` text, `.mat` or `.npz`.

    An AnnData file of many patients' cells is read as a table. The usual column names are found unaided, and the
    logger `milgpu` says what was taken for what. `docs/data.md` lists those names and the layout of each format, and
    `docs/cohorts.md` the tables of labels.

    Parameters
    ----------
    path : str, path, or a pandas, Polars or Arrow table
        A file may be compressed. A folder holds slides, with a file of features for each, as `docs/slides.md` says.
    bag, label, instance_label, group : str, optional
        The columns with these roles. In `.mat` and `.npz` files they name variables. For several labels, `label` and
        `instance_label` are lists of columns. For slides, `instance_label` is an array of their files, or a folder.
    target : {"classes", "multilabel", "regression", "survival"}, optional
        The kind of label, which travels with the bags. A list of labels, and `time`, imply theirs.
    time, event, censored : str, optional
        The columns of survival labels: the time, and either one whose 1 means an event or one whose 1 means none.
        `time` may be two columns: the time of the event, and that of the last follow-up.
    bounds : {"drop", "exact"}, optional
        For a regression's labels that are only bounds, such as `>10000`: leave their bags out, along with any others
        without a label, or take their numbers as exact. Otherwise they are an error.
    covariates : str or list of str, optional
        The columns, in the data or in `labels`, of values that belong to the bag, such as an age. Text becomes one-hot.
    merge_groups : bool, default=False
        Make one bag of each group's bags.
    allow_overlap : bool, default=False
        Let a given split keep the training bags that share a patient with a test bag, or are copies of one.
    instance_id : str, optional
        The column of the instances' own ids, which come back beside their scores.
    coords : list of two str, optional
        The columns of the instances' x and y, for heat maps. In `.mat` and `.npz` files, one variable;
        for slides, an array of their files, or a folder.
    weight : str, optional
        The column with a weight for each bag, in the data or in `labels`. It is never guessed.
    annotation : str, path or data frame, or a list of them, optional
        Labels of a few instances, for training: a column that has 1, 0 or a blank in each row, or a run's `review.csv`
        with some answers filled in. Of two answers for one instance, the later counts.
    subgroup : str, optional
        The column, in the data or in `labels`, by whose values the figures are also given, such as each bag's site.
        It is no feature, unless `keep` or `covariates` names it too.
    split : str or list of str, optional
        The columns of given splits, in the data or in `labels`.
    labels : str, path or data frame, or a list of them, optional
        A table with a row for each bag, whose columns the options above may name. Several are joined.
    splits : str, path or data frame, or a list of them, optional
        Split tables, files that each list one part, or a folder of either.
    positive : optional
        The label of the positive class, where the labels do not say.
    missing : str or list of str, optional
        Labels that mean that there is none, besides the usual ones such as `NA`.
    skip_unlabelled : bool, default=False
        Leave out the bags without a label. Otherwise they are an error.
    ignore : str or list of str, optional
        Columns to leave out.
    keep : str or list of str, optional
        Columns to keep although they look like ids, or give a label away.
    categorical : str or list of str, optional
        Columns to treat as text although they hold numbers or dates. They are one-hot coded up to 1,000 levels.
    impute : {"mean", "median"}, optional
        What a learner fills gaps with, from its training bags. For a table the default is "median"; other formats
        refuse gaps without it.
    like : fitted model or Schema, optional
        Read the data as the training data were read. Their column of weights is skipped, unless `weight` names it.
        A data frame without the column of the bags is then one bag.
    format : {"csv", "xlsx", "parquet", "arff", "c45", "mill", "uci_mi", "mat", "npz", "anndata", "slides"}
        By default it is found from the name and the content.
    delimiter, decimal, encoding : str, optional
        How text is written, such as "semicolon", "comma" and "cp1252". By default they are found from the content.
    sheet : str, optional
        The sheet of a workbook. The default is the largest visible one.
    label_options : dict, optional
        `bag`, `delimiter`, `decimal`, `encoding` and `sheet` for `labels`, where those above apply to the data.
    dates : {"day_first", "month_first"}, optional
        How to read a date such as 01/02/2024, if no other in its column shows it.
    names : str or path, optional
        C4.5's `.names` file. The default is the one beside the data.
    features : str, optional
        The array of a `.mat` or `.npz` file, or of each slide's, that holds the features.
        In AnnData, a layer or an entry of `obsm`.
    dtype : {"auto", "float32", "float64"}, default="auto"
        The type of the features. "auto" is float32, unless that would lose a feature's digits, as of a time stamp.
    skip_empty : bool, default=False
        Leave out slides without patches. Otherwise they are an error.
    cache_mb : float, default=256
        The most that the cache of slides' features holds.
    copy_to : str or path, optional
        A folder for plain copies of slides' features, each made when its slide is first streamed and kept for later
        runs. It pays for files that are compressed, or on a slow disk.

    Returns
    -------
    Dataset
    """
    is_path = isinstance(path, str | os.PathLike)
    given = Options.of(options)
    are_slides = is_path and _holds_slides(Path(path).expanduser(), given)
    source = existing_file(path) if is_path and not are_slides else path
    with _errors_named_after(None if are_slides else source):
        format_name = "slides" if are_slides else _find_format(source, given)
        if format_name == "parquet":
            given = Options.of(parquet.with_stated_options(source, options))
        _check_options_apply(format_name, given, options)
        digest = parquet.digest_if_large(source, given) if format_name == "parquet" else None
        digested = digest.read() if digest else None
        data = FORMATS[format_name].read(source, given) if digested is None else digested
    if (given.labels or given.splits) and not are_slides:  # slides are matched first, so that no other is opened
        data = with_tables(data, given, FORMATS[format_name].takes)
    with _errors_named_after(None if are_slides else source):
        data = _finished(data, given, judges_features=not are_slides)  # theirs stay on disk
        data = digest.expanded(data) if digest and digested is not None else data
    return with_reviews(data, given.annotation_tables) if given.annotation_tables else data


def _finished(data: Dataset, options: Options, judges_features: bool) -> Dataset:
    """Check that the data have what the target and the covariates need, settle their groups, and look for leaks."""
    warn_of_unknown_class(data.labels)
    if options.covariates and data.bags.covariates is None:
        raise InputError(
            f"the covariates {listed(options.covariates)} need a table that has them; name it with labels="
        )
    if options.subgroup and data.subgroups is None:
        raise InputError(f"subgroup={options.subgroup!r} is a column neither of the data nor of a table of labels=")
    if options.annotation and not data.bags.schema.options.get("annotation"):
        raise InputError(f"these data have no column {options.annotation!r}; give annotation= a file, as review.csv")
    outcomes = {options.label, data.bags.schema.options.get("label"), *options.outcome_columns()}
    leaked = [name for name in options.covariates if any(find_name(name, [own]) for own in outcomes if own)]
    if leaked:
        raise InputError(f"the covariate {listed(leaked)} is the label itself, which would give it away; leave it out")
    if target_kind(options.target).has_amounts and data.labels is not None and data.labels.dtype.kind not in "iuf":
        where = " in the table of labels" if options.labels else ""
        for bag, label in zip(data.bag_ids.tolist(), data.labels.tolist(), strict=True):
            if as_number(label) is None:
                fault = f"bag {bag} has the label {label!r}{where}, which is no number"
                raise InputError(f"{fault}; correct it, or name it under missing=")
        data.labels = data.labels.astype(float)
    infer_patient_groups(data, options)
    if not options.merge_groups:  # which merges the patients alone
        join_related_groups(data, options)
    if judges_features:
        data = without_label_copies(data, options)
    if options.merge_groups:
        data = merge_groups(data)
        join_related_groups(data, options)
    if options.like is None:
        check_covariates(data, options)
    return data


def _holds_slides(path: Path, options: Options) -> bool:
    is_one_slide = options.format is None and path.suffix.lower() in _OF_ONE_SLIDE
    if is_one_slide and path.suffix.lower() == ".h5ad" and path.is_file():
        return not anndata.holds_many_bags(path, options)
    return options.format == "slides" or path.is_dir() or is_one_slide


def _check_options_apply(format_name: str, options: Options, given: dict[str, Any]) -> None:
    """Refuse an option that would have no effect on this format."""
    if format_name not in FORMATS:
        raise InputError(f"format must be one of {', '.join(list(FORMATS)[:-1])}; got {format_name!r}")
    _, takes, refused = FORMATS[format_name]
    needs_table = "ignore" in refused and not options.labels  # since it has no named columns
    if options.needs_outcomes() and needs_table:
        raise InputError(f"the format {format_name} holds one label for a bag; put the others in a table of labels=")
    for option in ("weight", "split"):
        if getattr(options, option) and needs_table and not options.splits:
            fault = f"{option}= does not apply to the format {format_name}"
            raise InputError(f"{fault}, unless it names a column of labels=")
    accepted = set(takes)
    if options.labels:  # then these may be meant for that table
        accepted |= {"label", "group", "ignore", "missing", "skip_unlabelled", "bounds", "label_options", *DIALECT}
    accepted |= {"label_options"} if options.splits else set()
    for option in (*_FORMAT_OPTIONS, *refused):
        if option not in accepted and given.get(option) is not None and getattr(options, option):
            kind = {"frame": "a data frame", "slides": "slides"}.get(format_name, f"the format {format_name}")
            raise InputError(f"{option}= does not apply to {kind}")


@contextmanager
def _errors_named_after(source: Any) -> Iterator[None]:
    """A file's errors begin with its name, or say that it needs the catalogue. Any others stay as they are."""
    if not isinstance(source, Path):
        yield
        return
    try:
        with errors_named(source.name):
            yield
    except InputError as error:
        name = next((own for own in ("uci", "birds", "sival") if f"{own}/{source.name}" in sources()), None)
        name = "birds" if source.name.startswith("hja_birdsong_") else name
        if name is None:  # only `fetch` can make sense of those sets' files
            raise
        raise InputError(f"{source.name} is part of a public set: use dataset={name}, or fetch({name!r})") from error


def _find_format(source: Any, options: Options) -> str:
    """As the options say, else by a file's suffix, else by its first bytes, else by its first lines."""
    if not isinstance(source, Path):
        return "frame"
    return options.format or table_format(source) or classic.find_text_format(source, options)
