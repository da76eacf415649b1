from cmbrl.audit.new_rows import NewRows as TargetBatch  # noqa  # TEMPORARY
