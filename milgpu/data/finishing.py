"""The last step of reading, whatever the source."""

from milgpu.core.dataset import Dataset
from milgpu.core.labels import as_number
from milgpu.core.schema import find_name
from milgpu.core.targets import Regression
from milgpu.data.cohorts.merging import merge_groups
from milgpu.data.cohorts.other_ties import join_other_ties
from milgpu.data.cohorts.patients import with_barcode_patients
from milgpu.data.leaks import check_covariates, without_label_copies
from milgpu.data.options import Options
from milgpu.runtime.errors import InputError, listed


def finished(data: Dataset, options: Options, judges_features: bool = True) -> Dataset:
    """Check that the data have what the target and the covariates need, settle their groups, and look for leaks."""
    if options.covariates and data.bags.covariates is None:
        raise InputError(
            f"the covariates {listed(options.covariates)} need a table that has them; name it with labels="
        )
    outcomes = {options.label, data.bags.schema.options.get("label"), *options.outcome_columns()}
    leaked = [name for name in options.covariates if any(find_name(name, [own]) for own in outcomes if own)]
    if leaked:
        raise InputError(f"the covariate {listed(leaked)} is the label itself, which would give it away; leave it out")
    if options.target == Regression.name and data.labels is not None and data.labels.dtype.kind not in "iuf":
        where = " in the table of labels" if options.labels else ""
        for bag, label in zip(data.bag_ids.tolist(), data.labels.tolist(), strict=True):
            if as_number(label) is None:
                fault = f"bag {bag} has the label {label!r}{where}, which is no number"
                raise InputError(f"{fault}; correct it, or name it under missing=")
        data.labels = data.labels.astype(float)
    with_barcode_patients(data, options)
    if not options.merge_groups:  # which merges the patients alone
        join_other_ties(data, options)
    if judges_features:
        data = without_label_copies(data, options)
    if options.merge_groups:
        data = merge_groups(data)
        join_other_ties(data, options)
    if options.like is None:
        check_covariates(data, options)
    return data
