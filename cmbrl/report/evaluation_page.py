from cmbrl.report.monitor import monitor_verdict as verdict  # noqa  # TEMPORARY
from cmbrl.report.monitor import render_evaluation, summary_lines  # noqa  # TEMPORARY
