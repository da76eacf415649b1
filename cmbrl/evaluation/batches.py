from cmbrl.evaluation.subgroups import as_categories as grouped  # noqa  # TEMPORARY
