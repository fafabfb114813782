"""What each column of a table of instances is for, as far as the header and the options say."""

import logging
from dataclasses import replace

from milgpu.data.cohorts.patients import group_columns, is_group_name
from milgpu.data.cohorts.splits import is_split_name
from milgpu.data.options import ROLES, Options
from milgpu.data.tables.cells import find_cells, find_columns
from milgpu.data.tables.roles import find_roles, free_columns, is_id_name
from milgpu.data.tables.source import Source
from milgpu.runtime.errors import InputError, listed

log = logging.getLogger(__name__)


class Layout:
    """The columns of a table by their index. What it lacks may be in the tables of `labels`.

    Attributes
    ----------
    roles : dict of str to int
    groups, splits : list of int
        The columns that could hold the groups, and given splits. Their values decide.
    coords, features : list of int
    categorical : set of int
        The features that are text whatever they hold.
    trusted : set of int
        The features that are kept whatever they look like.
    ignored : set of int
    ids : list of int
        Left out: by the options, and by their names.
    of_bags, of_instances : dict of str to int
        By their names in the options: the outcomes and the covariates, and several instance labels.
    """

    def __init__(self, source: Source, options: Options) -> None:
        names = source.columns
        if options.labels is not None:
            options = replace(
                options,
                label=None,
                group=source.if_present(options.group),
                weight=source.if_present(options.weight),
                split=list(filter(source.if_present, options.split)),
                ignore=list(filter(source.if_present, options.ignore)),
            )
        self.roles = find_roles(source, options, (*ROLES, "weight", "instance_id"))
        free = free_columns(source, options, self.roles)
        self.groups = [self.roles.pop("group")] if "group" in self.roles else group_columns(free)
        self.splits = [source.require(name, "split") for name in options.split]
        coords = options.coords or filter(source.if_present, options.remembered("coords", ()))
        self.coords = [source.require(name, "coords") for name in coords]
        if len(options.coords) not in (0, 2):
            raise InputError(f"coords= takes the two columns of x and y, got {listed(options.coords)}")

        trained_on = options.like.features() if options.like else {}
        categorical = [name for name in options.categorical if name not in options.covariates]
        self.categorical = {source.require(name, "categorical") for name in categorical}
        self.categorical |= source.find_all(name for name, levels in trained_on.items() if None not in levels)
        self.trusted = {source.require(name, "keep") for name in options.keep if name not in options.covariates}
        self.trusted |= self.categorical | source.find_all(trained_on)
        sure_groups = [index for index in self.groups if index not in free or is_group_name(names[index])]
        if options.labels is None:
            self.of_bags = find_cells(source, options, needs_outcomes=True, needs_covariates=True)
        else:
            self.of_bags = find_columns(source, options.covariates, "covariates", is_needed=False)
        self.of_instances = find_columns(source, options.instance_label_columns, "instance_label", options.like is None)
        has_role = {*self.roles.values(), *sure_groups, *self.splits, *self.coords}
        has_role |= source.find_all([*options.outcome_columns(), *options.instance_label_columns, *options.covariates])
        self.ignored = {source.require(name, "ignore") for name in options.ignore}
        # Scoring needs no weights, so new data's are skipped unless they are named again.
        self.ignored |= source.find_all(options.weight_columns()) - source.find_all(trained_on) - has_role
        self.ignored |= source.find_all(options.remembered("ignore", ())) - self.trusted - has_role
        no_features = has_role | self.ignored | (set(source.index_levels or ()) - self.trusted)

        others = [index for index in range(len(names)) if index not in no_features]
        self.ids = [index for index in others if index not in self.trusted and is_id_name(names[index])]
        unnamed = [str(index + 1) for index in others if not names[index]]
        if unnamed:
            log.info("left out, since it has no name: column %s", ", ".join(unnamed))
        self.features = [index for index in others if index not in self.ids and names[index]]
        if not self.splits and not options.splits:
            self.splits = [index for index in self.features if index in free and is_split_name(names[index])]
        if source.stated_features is not None:
            self.trusted |= source.find_all(source.stated_features)
            self.ignored |= {*self.ids, *self.features} - self.trusted - {*self.splits, *self.groups}
            self.features = [index for index in self.features if index in self.trusted]
            self.ids = []
