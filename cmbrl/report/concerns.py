from cmbrl.report.verdicts import FEW_ROWS

__all__ = ["FEW_ROWS"]
