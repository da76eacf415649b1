from cmbrl.io.numbers import TableMarks as TableSpelling  # noqa  # TEMPORARY
